"""Records transformers' float32 answers. It needs PyTorch: `python -m tests.references.record`."""

import json
import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import END_OF_TURN, EOS, TOKENIZER_SIZE, declare_tokenizer, write_json, write_tiny_llama
from tests.references import FAMILIES, FAMILY_LENGTH, FOLDER, SAMPLED, SETTINGS, SIZES, TOKENIZERS, VARIANTS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
# Tests demand the same greedy tokens, which is fair only if rounding cannot change the winner.
LEAST_MARGIN = 0.002

SHARED = (
    "The people who first came down to the water did not know the way, so they made their way by day and would look "
    "around for a long time before they went on. Many of them said that there was no other way to get through, and "
    "most of them were right about that."
)
PROMPTS = [
    "Paris is",
    "One, two, three,",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "A café in 東京 sells tea for 3 € 🙂 and",
    SHARED + " Then one day",
    SHARED + " What did they find when they came back? They",
    SHARED + " After a very long time, a man who had been there before said that he would write it all down, and so",
]
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
THEIR_NAMES = {"n": "num_return_sequences", "best_of": "num_beams", "min_tokens": "min_new_tokens"}
DRAWN = [
    {"typical_p": 0.3, "temperature": 1.5},
    {"typical_p": 0.8, "top_k": 30},
    {"eta_cutoff": 0.02},
    {"eta_cutoff": 0.2, "temperature": 2.0},
    {"epsilon_cutoff": 0.01},
    {"epsilon_cutoff": 0.99},
    {"top_p": 0.7, "min_p": 0.05, "temperature": 2.0, "repetition_penalty": 1.5},
]


class Recorder:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.name = name
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def greedy(self, prompt_ids):
        """Goes on past any end token."""
        tokens, logprobs, new, past = [], [], prompt_ids, None
        for _ in range(NEW_TOKENS):
            output = self.model(torch.tensor([new]), past_key_values=past, use_cache=True)
            best = output.logits[0, -1].log_softmax(-1).topk(2)
            assert best.values[0] - best.values[1] > LEAST_MARGIN, f"a near tie after {prompt_ids + tokens}"
            new, past = [best.indices[0].item()], output.past_key_values
            tokens += new
            logprobs.append(round(best.values[0].item(), 6))
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return {"prompt_token_ids": prompt_ids, "token_ids": tokens, "logprobs": logprobs, "text": text}

    def case(self, prompt):
        return {"prompt": prompt, **self.greedy(self.tokenizer.encode(prompt))}

    def chat(self):
        ids = self.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
        return {"messages": MESSAGES, **self.greedy(ids)}

    @torch.no_grad()
    def error(self, cases, dtype):
        """The relative L2 error of transformers' own logits in `dtype`, over every position of the cases."""
        narrow = AutoModelForCausalLM.from_pretrained(self.name, dtype=getattr(torch, dtype))
        sequences = [torch.tensor([case["prompt_token_ids"] + case["token_ids"]]) for case in cases]
        exact, rounded = (
            torch.cat([model(ids).logits[0] for ids in sequences]).double() for model in (self.model, narrow)
        )
        return round(((rounded - exact).norm() / exact.norm()).item(), 6)

    def generated(self, ours, theirs):
        """What `generate` gives for the first prompt, beside our name for the same settings."""
        prompt = torch.tensor([self.tokenizer.encode(PROMPTS[0])])
        ends = [EOS, END_OF_TURN, *ours.get("stop_token_ids", ())]
        options = {"suppress_tokens": list(range(TOKENIZER_SIZE, 512)), "eos_token_id": ends, "pad_token_id": EOS}
        options |= {"max_new_tokens": ours["max_tokens"], "return_dict_in_generate": True, "output_scores": True}
        result = self.model.generate(prompt, **options | theirs)
        if theirs.get("do_sample"):  # the distribution of the first token
            best = result.scores[0][0].log_softmax(-1).topk(20)
            kept = best.values.isfinite()
            logprobs = [round(value, 6) for value in best.values[kept].tolist()]
            return {"params": ours, "token_ids": best.indices[kept].tolist(), "logprobs": logprobs}
        outputs = result.sequences[:, prompt.shape[1] :].tolist()
        stops = [next((at + 1 for at, token in enumerate(output) if token in ends), None) for output in outputs]
        return {"params": ours, "outputs": [output[:stop] for output, stop in zip(outputs, stops, strict=True)]}

    def decoding(self):
        def case(fixed_ours, fixed_theirs, params):
            renamed = {THEIR_NAMES.get(name, name): value for name, value in params.items()}
            theirs = {name: value for name, value in renamed.items() if name != "stop_token_ids"}
            return self.generated(fixed_ours | params, fixed_theirs | theirs)

        drawn = {"max_tokens": 1, "min_p_last": True}, {"do_sample": True, "top_k": 0}
        greedy = {"max_tokens": 24, "temperature": 0}, {}
        words = self.greedy(self.tokenizer.encode(PROMPTS[0]))["token_ids"]
        bans = [{"bad_words_ids": [words[2:5], words[:1] * 2, [words[9]]]}, {"bad_words_ids": [words[:2]]}]
        bans += [{"no_repeat_ngram_size": size, "repetition_penalty": 0.3} for size in (1, 2, 3)]
        searches = [{"n": 1}, {"n": 3, "best_of": 3}, {"n": 2, "best_of": 4, "no_repeat_ngram_size": 1}]
        searches += [{"n": 2, "best_of": 2, "repetition_penalty": 0.2, "bad_words_ids": [words[:2]]}]
        # Common end tokens, so that beams finish at many lengths.
        ending = {"n": 3, "best_of": 3, "stop_token_ids": list(range(300, 400, 2))}
        searches += [
            ending | {"length_penalty": penalty, "early_stopping": early}
            for penalty in (-1.0, 0.0, 1.0, 2.0)
            for early in (False, True, "never")
        ]
        searches += [ending | {"min_tokens": 5}]
        return {
            "drawn": [case(*drawn, params) for params in DRAWN],
            "greedy": [case(*greedy, params) for params in bans],
            "beams": [case({"max_tokens": 14, "use_beam_search": True}, {}, params) for params in searches],
        }

    def everything(self):
        assert len(self.tokenizer.encode(SHARED)) >= 48
        cases = [self.case(prompt) for prompt in PROMPTS]
        errors = {dtype: self.error(cases[SAMPLED], dtype) for dtype in ("bfloat16", "float16")}
        return {"cases": cases, "chat": self.chat(), "errors": errors}


def family_case(folder, overrides, max_model_len, prompt_ids):
    recorder = Recorder(write_tiny_llama(folder, **overrides))
    if max_model_len:  # dynamic RoPE keeps the frequencies of the longest text that it has seen
        recorder.model(torch.zeros((1, max_model_len), dtype=torch.long))
    return recorder.greedy(prompt_ids)


def setting(folder, changes):
    """What transformers builds from a config.json."""
    write_json(Path(folder) / "config.json", SIZES | {"pad_token_id": 0} | changes)
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).model
    rotary, layers = type(model.rotary_emb)(config), [layer.self_attn for layer in model.layers]
    for_all = getattr(config, "sliding_window", None)
    return {
        "shapes": {name: list(x.shape) for name, x in model.layers[0].named_parameters()},
        "head_dim": layers[0].head_dim,
        "max_position_embeddings": config.max_position_embeddings,
        "rms_norm_eps": config.rms_norm_eps,
        "windows": [getattr(layer, "sliding_window", for_all) or 0 for layer in layers],
        "frequencies": [float(f"{value:.8g}") for value in rotary.inv_freq.tolist()],
        "gain": rotary.attention_scaling,
    }


def tokenized(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [*MESSAGES, {"role": "assistant", "content": "the 12 people"}, {"role": "user", "content": " and then"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return {"text": PROMPTS[3], "token_ids": tokenizer.encode(PROMPTS[3]), "messages": messages, "chat_ids": chat}


def families(folder):
    prompt_ids = Recorder(write_tiny_llama(f"{folder}/tiny")).tokenizer.encode(PROMPTS[6])[: FAMILY_LENGTH - NEW_TOKENS]
    assert len(prompt_ids) + NEW_TOKENS == FAMILY_LENGTH
    return {
        "cases": {name: family_case(f"{folder}/{name}", *FAMILIES[name], prompt_ids) for name in FAMILIES},
        "settings": [setting(folder, changes) for changes in SETTINGS],
        "tokenizers": [tokenized(declare_tokenizer(f"{folder}/{at}", *kind)) for at, kind in enumerate(TOKENIZERS)],
    }


def write(name, value):
    """Puts each list of numbers on one line."""
    text = json.dumps(value, indent=1, ensure_ascii=False)
    text = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    (FOLDER / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def main():
    with tempfile.TemporaryDirectory() as folder:
        write("tiny", Recorder(write_tiny_llama(f"{folder}/tiny")).everything())
        write("decoding", Recorder(f"{folder}/tiny").decoding())
        recorders = {name: Recorder(write_tiny_llama(f"{folder}/{name}", **VARIANTS[name])) for name in VARIANTS}
        write("variants", {name: recorder.case(SHARED) for name, recorder in recorders.items()})
        write("families", families(folder))
    write("smollm2", Recorder(SMOLLM).everything())


if __name__ == "__main__":
    main()
