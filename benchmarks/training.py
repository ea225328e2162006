"""Times `update_weights`, `sleep` and `wake_up`, and one backward pass. The weights are random.

The engine serves bfloat16 from the masters' type. Each call is timed to its return, when its work on the device is
done, under a guard that forbids transfers to or from the host. The first call counts too.

    python benchmarks/training.py benchmarks/shapes/8b
    python benchmarks/training.py benchmarks/shapes/8b --masters bfloat16 --gradient 4 2048
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxserve import LLM, SamplingParams
from jaxserve.models import load_model, token_logprobs
from jaxserve.runner.memory import bytes_in_use, device_stats, size_of
from jaxserve.runner.programs import compiles_so_far

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
PROMPT = list(range(10, 24))


def time_calls(llm: LLM, model: Any, rounds: int) -> None:
    calls: list[tuple[str, Callable[[], Any]]] = [
        ("update_weights", lambda: llm.update_weights(model)),
        ("sleep", llm.sleep),
        ("wake_up", llm.wake_up),
        ("sleep(level=2)", lambda: llm.sleep(level=2)),
        ("update_weights after level 2", lambda: llm.update_weights(model)),
        ("wake_up after level 2", llm.wake_up),
    ]
    times: dict[str, list[float]] = {name: [] for name, _ in calls}
    used, expected, compiles, same = {}, generate(llm), compiles_so_far(), 0
    for _ in range(rounds):
        for name, call in calls:
            with jax.transfer_guard_host_to_device("disallow_explicit"):
                with jax.transfer_guard_device_to_host("disallow_explicit"):
                    began = time.perf_counter()
                    call()
                times[name].append(time.perf_counter() - began)
            used[name] = bytes_in_use()
        same += generate(llm) == expected
    for name, seconds in times.items():
        print(f"{name}: median {np.median(seconds):.3f} s, most {max(seconds):.3f} s, {used[name] / 1e9:.1f} GB in use")
    compiles, peak = compiles_so_far() - compiles, device_stats().get("peak_bytes_in_use", 0)
    print(f"{compiles} compiles; a peak of {peak / 1e9:.1f} GB; the first output again in {same} of {rounds} rounds")
    assert same == rounds, "the same weights gave another output"  # last, so that the times are not lost


def generate(llm: LLM) -> Any:
    return llm.generate([PROMPT], GREEDY, use_tqdm=False)[0].outputs[0]


def compare(output: Any, model: Any) -> None:
    theirs = np.array([entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)])
    ours = np.asarray(token_logprobs(model, [PROMPT + output.token_ids], dtype="bfloat16"))[0, len(PROMPT) :]
    print(f"token_logprobs differs from the engine by at most {np.abs(ours - theirs).max():.4f}")


def time_gradient(model: Any, texts: int, length: int) -> None:
    tokens = jax.device_put(np.random.default_rng(0).integers(model.config.vocab_size, size=(texts, length)))
    gradient = jax.jit(jax.grad(lambda model, tokens: token_logprobs(model, tokens, dtype="bfloat16").mean()))
    compiled = gradient.lower(model, tokens).compile()
    jax.block_until_ready(compiled(model, tokens))
    began = time.perf_counter()
    gradients = jax.block_until_ready(compiled(model, tokens))
    seconds, plan = time.perf_counter() - began, compiled.memory_analysis()
    finite = all(bool(jax.numpy.isfinite(leaf).all()) for leaf in jax.tree.leaves(gradients))
    print(
        f"the gradient of {texts} x {length} tokens: {seconds:.2f} s, {plan.temp_size_in_bytes / 1e9:.1f} GB beside "
        f"the weights and their gradients, {'finite' if finite else 'NOT FINITE'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--masters", default="float32", help="the type of the caller's weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gradient", type=int, nargs=2, metavar=("TEXTS", "LENGTH"), help="also time a backward pass")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    model = load_model(args.model, dtype=args.masters, load_format="dummy")
    print(f"{jax.local_devices()[0].device_kind}: {size_of(model) / 1e9:.1f} GB of {args.masters} masters")
    with LLM(model, **{"dtype": "bfloat16", "max_num_seqs": 16, "max_num_batched_tokens": 16} | args.options) as llm:
        time_calls(llm, model, args.rounds)
        output = generate(llm)
    compare(output, model)
    if args.gradient:
        time_gradient(model, *args.gradient)


if __name__ == "__main__":
    main()
