"""Has PEFT save adapters, and records its answers with them: `python -m tests.references.record_adapters`.

It needs PyTorch and peft.
"""

import shutil
import tempfile
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.checkpoints import END_OF_TURN, EOS, TOKENIZER_SIZE
from tests.models.rounding import nearest_e4m3, rounded_weight
from tests.references import adapters
from tests.references.record import LEAST_MARGIN, SMOLLM, write


def load(folder, adapter=None, quantization=None):
    has_tower = Path(folder).name in ("smolvlm", "llava")
    model = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32
    )
    for name, module in model.named_modules():
        if quantization and name.endswith("_proj"):
            module.weight.copy_(torch.from_numpy(rounded_weight(module.weight.numpy(), quantization)))
            if quantization == "fp8":  # the adapter reads the input as it was
                module.register_forward_pre_hook(lambda _, inputs: round_to_fp8(inputs[0]))
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def round_to_fp8(x):
    step = x.abs().amax(-1, keepdim=True) / 448
    return torch.from_numpy(nearest_e4m3((x / step).numpy())).float() * step


def save(name, folder, dtype, settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for key, weight in model.named_parameters():
        if "lora_B" in key and "vision" not in key:  # training on text leaves a tower's at zero
            weight.normal_(std=0.15)
    model.peft_config["default"].base_model_name_or_path = f"tiny-{folder.name}"
    model.to(getattr(torch, dtype)).save_pretrained(adapters.SAVED / name, save_embedding_layers=False)
    (adapters.SAVED / name / "README.md").unlink()


def greedy(model, prompt):
    ids, logprobs = list(prompt), []
    for _ in range(adapters.NEW_TOKENS):
        best = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(2)
        assert best.values[0] - best.values[1] > LEAST_MARGIN, f"a near tie after {ids}"
        ids.append(best.indices[0].item())
        logprobs.append(round(best.values[0].item(), 6))
    return {"prompt_token_ids": prompt, "token_ids": ids[len(prompt) :], "logprobs": logprobs}


def beams(model, prompt):
    options = {"suppress_tokens": list(range(TOKENIZER_SIZE, 512)), "eos_token_id": [EOS, END_OF_TURN]}
    options |= {"num_beams": adapters.BEAMS["best_of"], "num_return_sequences": adapters.BEAMS["n"]}
    made = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=adapters.BEAMS["max_tokens"], **options)
    return made[:, len(prompt) :].tolist()


@torch.no_grad()
def main():
    shutil.rmtree(adapters.SAVED, ignore_errors=True)
    with tempfile.TemporaryDirectory() as root:
        folders = {name: make(Path(root, name)) for name, make in adapters.MODELS.items()}
        models = {"none": load(folders["llama"])}
        for name, (base, dtype, settings) in adapters.ADAPTERS.items():
            save(name, folders[base], dtype, settings)
            models[name] = load(folders[base], adapters.SAVED / name)
        record = {name: [greedy(model, prompt) for prompt in adapters.PROMPTS] for name, model in models.items()}
        record["beams"] = {name: beams(models[name], adapters.PROMPTS[1]) for name in ("all", "patterns")}
        for kind in adapters.QUANTIZATIONS:
            paths = {"none": None, "all": adapters.SAVED / "all", "patterns": adapters.SAVED / "patterns"}
            record[kind] = {
                name: greedy(load(folders["llama"], path, kind), adapters.PROMPTS[1]) for name, path in paths.items()
            }
        real = load(SMOLLM, adapters.write_for_smollm(Path(root, "real")))
        record["smollm2"] = [greedy(real, AutoTokenizer.from_pretrained(SMOLLM).encode("Paris is"))]
    write("adapters", record)


if __name__ == "__main__":
    main()
