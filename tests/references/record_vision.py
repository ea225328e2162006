"""Records transformers' answers about images: `python -m tests.references.record_vision [real]`. It needs PyTorch."""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor, LlavaProcessor

from tests.checkpoints import write_json
from tests.references import vision
from tests.references.record import LEAST_MARGIN, write
from tests.vision_checkpoints import MODELS, write_tiny_vision

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3")


def processor_of(name):
    """As AutoProcessor makes it, but always on Pillow: torchvision resizes to slightly other pixels."""
    settings, _ = LlavaProcessor.get_processor_dict(name)
    kind = LlavaProcessor if settings.pop("processor_class") == "LlavaProcessor" else Idefics3Processor
    settings = {key: value for key, value in settings.items() if key not in ("image_processor", "audio_tokenizer")}
    return kind(vision.their_image_processor(name), AutoTokenizer.from_pretrained(name), **settings)


class Recorder:
    def __init__(self, name):
        self.name, self.processor = name, processor_of(name)
        self.model, report = AutoModelForImageTextToText.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        assert all(".head." in key for key in report["missing_keys"]), report

    def greedy(self, inputs, count=16):
        """Goes on past any end token."""
        tokens, logprobs, output = [], [], self.model(**inputs, use_cache=True)
        for _ in range(count):
            best = output.logits[0, -1].log_softmax(-1).topk(2)
            assert best.values[0] - best.values[1] > LEAST_MARGIN, f"a near tie in {self.name} after {tokens}"
            tokens.append(best.indices[0].item())
            logprobs.append(round(best.values[0].item(), 6))
            output = self.model(input_ids=best.indices[None, :1], past_key_values=output.past_key_values)
        prompt = {"prompt_token_ids": inputs["input_ids"][0].tolist()} if "input_ids" in inputs else {}
        return prompt | {"token_ids": tokens, "logprobs": logprobs, "text": self.processor.decode(tokens)}

    def inputs(self, case):
        prompt = vision.prompt_of(case)
        images = prompt["multi_modal_data"]["image"] or None
        return self.processor(text=prompt["prompt"], images=images, return_tensors="pt")

    def chat(self, messages, count=16):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.greedy(self.processor.apply_chat_template(messages, **options), count)

    def soft(self):
        rows = torch.cat([self.model.get_input_embeddings().weight, torch.from_numpy(vision.table())])
        return self.greedy({"inputs_embeds": rows[None, vision.SOFT_IDS]})

    def error(self):
        """The relative L2 error of transformers' own logits in bfloat16, over every position of the prompts."""
        narrow = AutoModelForImageTextToText.from_pretrained(self.name, dtype=torch.bfloat16)
        exact, rounded = (
            torch.cat([model(**self.inputs(case)).logits[0] for case in vision.CASES[:2]]).double()
            for model in (self.model, narrow)
        )
        return round(((rounded - exact).norm() / exact.norm()).item(), 6)

    def everything(self):
        cases = [self.greedy(self.inputs(case)) for case in vision.CASES]
        return {"cases": cases, "chat": self.chat(vision.conversation()), "soft": self.soft(), "error": self.error()}


def sparse(folder, family):
    text = vision.SPARSE["text_config"] if family == "llama" else {"model_type": family}
    write_json(Path(folder) / "config.json", vision.SPARSE | {"text_config": text})
    config = AutoConfig.from_pretrained(folder).text_config
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return [getattr(config, key) for key in (*keys, "num_key_value_heads")]


@torch.no_grad()
def main():
    if sys.argv[1:] == ["real"]:
        return write("smolvlm", Recorder(vision.SMOLVLM).chat(vision.photograph_chat(), 48))
    with tempfile.TemporaryDirectory() as folder:
        models = {name: Recorder(write_tiny_vision(f"{folder}/{name}", name)).everything() for name in MODELS}
        write("vision", models | {"sparse": {family: sparse(folder, family) for family in FAMILIES}})


if __name__ == "__main__":
    main()
