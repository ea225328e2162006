# /// script
# requires-python = ">=3.11"
# dependencies = ["lm-eval[api,hf]>=0.4.13"]
# ///
"""Scores a running server with lm-eval's `local-completions`, and the same model with its transformers back end.

    jaxserve serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 &
    uv run tests/frontends/openai/evaluation/compare.py [MODEL] [--base-url URL]

There is a task for each kind of request that lm-eval makes. Exits with 1 if the two differ on any question.
"""

import argparse
import json
import sys
from pathlib import Path

import datasets
import lm_eval

TOLERANCE = 1e-3  # of a log-likelihood, which is a sum over tokens
QUESTIONS = list(map(json.loads, Path(__file__).with_name("questions.jsonl").read_text("utf-8").splitlines()))
PROMPT = "Question: {{question}}\nAnswer:"


def task(name, output_type, metrics, **settings):
    return {
        "task": name,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(QUESTIONS)),
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": output_type,
        "metric_list": [{"metric": metric} for metric in metrics],
        "doc_to_text": PROMPT,
        "doc_to_target": "answer",
    } | settings


def tasks():
    generation = {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False}
    stripped = [{"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}]
    return [
        task(
            "choose",
            "multiple_choice",
            ["acc", "acc_norm"],
            doc_to_choice="choices",
            doc_to_target="{{choices.index(answer)}}",
        ),
        task("predict", "loglikelihood", ["acc", "perplexity"], doc_to_target=" {{answer}}", num_fewshot=2),
        task(
            "read",
            "loglikelihood_rolling",
            ["word_perplexity"],
            doc_to_text="",
            doc_to_target=PROMPT + " {{answer}}",
        ),
        task(
            "write",
            "generate_until",
            ["exact_match"],
            generation_kwargs=generation,
            filter_list=stripped,
            num_fewshot=2,
        ),
    ]


def evaluate(backend, arguments):
    return lm_eval.simple_evaluate(
        backend, arguments, tasks(), batch_size=4, device="cpu", bootstrap_iters=0, log_samples=True
    )


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def answers(run, name):
    """Each log-likelihood, each verdict on whether a text is the greedy one, and each text that was generated."""
    return leaves([sample["resps"] for sample in sorted(run["samples"][name], key=lambda sample: sample["doc_id"])])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    served = evaluate("local-completions", {"model": options.model, "base_url": f"{options.base_url}/v1/completions"})
    reference = evaluate("hf", {"pretrained": options.model, "dtype": "float32"})
    failed = False
    for name, scores in reference["results"].items():
        for key, score in scores.items():
            if key.endswith(",none") and "stderr" not in key:
                print(
                    f"{name} {key.removesuffix(',none')}: {served['results'][name][key]:.6g}, transformers {score:.6g}"
                )
        pairs = list(zip(answers(served, name), answers(reference, name), strict=True))
        gaps = [abs(ours - theirs) for ours, theirs in pairs if isinstance(theirs, float)]
        wrong = sum(not gap <= TOLERANCE for gap in gaps)
        wrong += sum(ours != theirs for ours, theirs in pairs if not isinstance(theirs, float))
        print(f"{name}: {wrong} of {len(pairs)} answers differ; the largest gap is {max(gaps, default=0):.1e}")
        failed |= wrong > 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
