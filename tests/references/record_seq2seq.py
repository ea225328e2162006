"""Records transformers' answers for Whisper and T5. It needs PyTorch: `python -m tests.references.record_seq2seq`."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import (
    AutoTokenizer,
    T5ForConditionalGeneration,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)
from transformers.models.t5.modeling_t5 import T5Attention

from tests.references import FOLDER
from tests.seq2seq import recordings
from tests.seq2seq.checkpoints import MODELS, PREVIOUS, RATE, STAMP_BIAS, sound

NEW_TOKENS, LEAST_MARGIN = 24, 0.001
AS_IT_IS = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
TEXTS = ["the water", "they said that there was no other way to get through, and most of them were right", "one day"]
REAL_TEXTS = [
    "translate English to German: The house is wonderful, and the garden behind it is full of old apple trees.",
    "Answer the question. What is the capital of France?",
    "summarize: " + "The committee met on Tuesday and decided to repair the bridge before the winter comes. " * 12,
]


class Recorder:
    def __init__(self, name, hears):
        self.name, self.kind = name, WhisperForConditionalGeneration if hears else T5ForConditionalGeneration
        self.model = self.kind.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.features = WhisperFeatureExtractor.from_pretrained(name) if hears else None

    def inputs(self, given):
        if self.features:
            return {"input_features": self.features(given, sampling_rate=RATE, return_tensors="pt").input_features}
        return {"input_ids": self.tokenizer(given, return_tensors="pt").input_ids}

    def logprobs(self, model, inputs, ids):
        inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        return model(**inputs, decoder_input_ids=torch.tensor([ids[:-1]])).logits[0].float().log_softmax(-1)

    def greedy(self, given, length=NEW_TOKENS, **options):
        inputs = self.inputs(given)
        made = self.model.generate(
            **inputs, **options, max_new_tokens=length, return_dict_in_generate=True, output_scores=True
        )
        ids, best = made.sequences[0].tolist(), torch.cat(made.scores).topk(2).values
        assert (best[:, 0] - best[:, 1]).min() > LEAST_MARGIN, f"a near tie in {self.name}"
        first = len(ids) - len(best)
        logprobs = self.logprobs(self.model, inputs, ids)[range(len(ids) - 1), ids[1:]][first - 1 :]
        before, whole = self.tokenizer.batch_decode([ids[:first], ids], **AS_IT_IS)
        return {
            "encoder": inputs["input_ids"][0].tolist() if "input_ids" in inputs else None,
            "prompt": ids[:first],
            "tokens": ids[first:],
            "logprobs": [round(value, 5) for value in logprobs.tolist()],
            "text": whole.removeprefix(before),
        }

    def timed(self, given):
        """With a bias, since a random model would choose few timestamps."""
        options = {"return_timestamps": True, "force_unique_generate_call": True, "return_dict_in_generate": True}
        biases = [[[token], bias] for token, bias in STAMP_BIAS.items()]
        made = self.model.generate(**self.inputs(given), **options, max_new_tokens=NEW_TOKENS, sequence_bias=biases)
        return made.sequences[0].tolist()

    def beams(self, given, length=10):
        options = {"num_beams": 3, "max_new_tokens": length, "return_dict_in_generate": True}
        return self.model.generate(**self.inputs(given), **options).sequences[0].tolist()

    def error(self, dtype, givens, cases):
        """The root mean square, over every logprob."""
        model, squares = self.kind.from_pretrained(self.name, dtype=getattr(torch, dtype)), []
        for given, case in zip(givens, cases, strict=True):
            arguments = self.inputs(given), case["prompt"] + case["tokens"]
            squares.append((self.logprobs(model, *arguments) - self.logprobs(self.model, *arguments)) ** 2)
        return torch.cat(squares).mean().sqrt().item()


def tiny(name, folder):
    recorder = Recorder(folder, hears := name.startswith("whisper"))
    givens = [sound(seed, seconds) for seed, seconds in enumerate([1.5, 2, 0.3])] if hears else TEXTS
    record = {"given": None if hears else TEXTS, "cases": [recorder.greedy(given) for given in givens]}
    record["beams"] = recorder.beams(givens[1])
    record["errors"] = {dtype: recorder.error(dtype, givens, record["cases"]) for dtype in ("bfloat16", "float16")}
    if name == "whisper80":
        earlier = [PREVIOUS, *recorder.tokenizer.encode(" the water", add_special_tokens=False)]
        record["apart"] = recorder.greedy(givens[0], language="de", task="translate", prompt_ids=torch.tensor(earlier))
        record["timed"] = recorder.timed(givens[1])
    elif not hears:
        record["apart"] = recorder.greedy(TEXTS[1], decoder_input_ids=torch.tensor([[0, *range(300, 320)]]))
    return record


def real_whisper():
    recorder, sentences = Recorder(recordings.WHISPER, True), recordings.sentences()
    inputs = recorder.inputs(recordings.joined(1))
    (timed,) = recorder.model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    cases = [recorder.greedy(one, 100) for one in sentences]
    return {
        "cases": cases,
        "beams": recorder.beams(sentences[0], 100),
        "errors": {"bfloat16": recorder.error("bfloat16", sentences[:1], cases[:1])},
        "segments": [
            [round(float(one["start"]), 2), round(float(one["end"]), 2), recorder.tokenizer.decode(one["tokens"])]
            for one in timed
        ],
    }


def real_t5(name):
    recorder = Recorder(name, False)
    cases = [recorder.greedy(text, 40) for text in REAL_TEXTS]
    errors = {dtype: recorder.error(dtype, REAL_TEXTS[:1], cases[:1]) for dtype in ("bfloat16", "float16")}
    return {"given": REAL_TEXTS, "cases": cases, "beams": recorder.beams(REAL_TEXTS[0], 40), "errors": errors}


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as root:
        records = {name: tiny(name, write(Path(root, name))) for name, write in MODELS.items()}
    records |= {recordings.WHISPER: real_whisper()} | {name: real_t5(name) for name in recordings.T5S}
    after = torch.arange(-128, 129)
    records["buckets"] = [T5Attention._relative_position_bucket(after, both).tolist() for both in (False, True)]
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    (FOLDER / "seq2seq.json").write_text("{\n" + lines + "\n}\n")


if __name__ == "__main__":
    main()
