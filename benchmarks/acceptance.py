"""How many drafts real models accept, and how many steps that saves. `docs/speculation.md` gives the results.

python benchmarks/acceptance.py
"""

from jaxserve import LLM, SamplingParams

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
EDITS = [
    """Rename the variable `total` to `amount` in this function, and change nothing else.

def invoice(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity <= 0:
            continue
        total += item.price * item.quantity
    if total > 100:
        total *= 0.95
    return round(total * (1 + tax_rate), 2)
""",
    """Correct the spelling in this text, and change nothing else.

The library opens at nine on weekdays and at ten on Saturdays. Visitors may borow up to five books at a time, and must
return them within three weeks. The reading room on the second flor is kept for quiet study, so please take phone calls
in the hall. Childen under twelve must come with an adult.
""",
    """Change the port to 9090 in this configuration, and give the whole file.

{"server": {"host": "localhost", "port": 8080, "workers": 4}, "database": {"name": "orders", "user": "reader",
"timeout_seconds": 30}, "logging": {"level": "info", "file": "server.log"}}
""",
]
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
]
RUNS = [  # the method, and its tasks with their temperatures
    ({"method": "ngram"}, [("editing", EDITS, 0), ("questions", QUESTIONS, 0)]),
    ({"method": "lookahead"}, [("editing", EDITS, 0)]),
    ({"method": "draft_model", "model": DRAFT_MODEL}, [("questions", QUESTIONS, 0), ("questions", QUESTIONS, 0.7)]),
]
OPTIONS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 64, "kv_cache_tokens": 512}


def answers(llm: LLM, prompts: list[str], temperature: float) -> list:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    results = llm.chat(chats, SamplingParams(temperature=temperature, max_tokens=96, seed=0), use_tqdm=False)
    return [result.outputs[0] for result in results]


def main() -> None:
    with LLM(MODEL, **OPTIONS) as llm:
        plain = {"editing": answers(llm, EDITS, 0), "questions": answers(llm, QUESTIONS, 0)}
    print("| Method | Task | Temperature | Tokens | Drafts | Accepted | Steps saved | Same output |")
    for config, tasks in RUNS:
        with LLM(MODEL, **OPTIONS, speculative_config=config | {"num_speculative_tokens": 4}) as llm:
            for task, prompts, temperature in tasks:
                outputs = answers(llm, prompts, temperature)
                tokens = sum(len(output.token_ids) for output in outputs)
                drafts = sum(output.num_draft_tokens for output in outputs)
                accepted = sum(output.num_accepted_tokens for output in outputs)
                same = [output.token_ids for output in outputs] == [output.token_ids for output in plain[task]]
                shares = f"{accepted} ({accepted / max(drafts, 1):.0%})", f"{accepted / tokens:.0%}"
                cells = f"`{config['method']}`", task, temperature, tokens, drafts, *shares, "" if temperature else same
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
