"""Holds multi-turn chats with a server that has replicas, and prints how much of the prompts their caches supplied.

    python benchmarks/replica_routing.py http://127.0.0.1:8000

Run it on a fresh server for each --routing-policy.
"""

import argparse
import json
import random
import re
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_WORDS = "the of and to in is that it for on with as was by at from this be or an".split()  # noqa: SIM905
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _by_replica(url: str, metric: str) -> Counter[str]:
    page, totals = _OPENER.open(f"{url}/metrics").read().decode(), Counter[str]()
    for replica, value in re.findall(rf'^vllm:{metric}_total\{{.*replica="(\w+)"}} (\S+)$', page, re.MULTILINE):
        totals[replica] += int(value)
    return totals


def chat(url: str, *, chats: int, turns: int, concurrency: int, words: int) -> dict[str, Any]:
    """All chats share a system prompt. In each round every chat has a turn, in a new order."""
    rng = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(_WORDS, k=words))}

    def answer(history: list[dict[str, str]]) -> None:
        body = json.dumps({"messages": history, "temperature": 0, "max_tokens": 8}).encode()
        reply = json.load(_OPENER.open(f"{url}/v1/chat/completions", body))
        history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})

    system = message("system")
    histories = [[system] for _ in range(chats)]
    with ThreadPoolExecutor(concurrency) as pool:
        for _ in range(turns):
            rng.shuffle(histories)
            for history in histories:
                history.append(message("user"))
            list(pool.map(answer, histories))
    prompted, cached = (_by_replica(url, f"prefix_cache_{name}").total() for name in ("queries", "hits"))
    return {
        "prompt_tokens": prompted,
        "cached_tokens": cached,
        "cached_share": round(cached / prompted, 3),
        "requests_by_replica": sorted(_by_replica(url, "request_success").values()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    for name, default in {"chats": 16, "turns": 5, "concurrency": 4, "words": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    print(json.dumps(chat(**vars(parser.parse_args()))))
