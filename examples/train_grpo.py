"""Teaches a model to favour the letter e, by GRPO. Rollouts and training share one module, in one process.

Usage: python examples/train_grpo.py MODEL (it needs optax)
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxserve import LLM, SamplingParams
from jaxserve.models import load_model, token_logprobs

PROMPTS = ["Once upon a time", "The water was"]
GROUP, MAX_TOKENS = 8, 8


def reward(text: str) -> float:
    return text.count("e") / max(len(text), 1)


def train(name: str, *, steps: int, learning_rate: float, dtype: str) -> Iterator[float]:
    """Yields each step's mean reward."""
    model = load_model(name, dtype="float32")  # the masters. A module is a pytree of its weights
    optimizer = optax.adam(learning_rate)
    moments = optimizer.init(model)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def learn(model: Any, moments: Any, tokens: Any, mask: Any, advantages: Any) -> tuple[Any, Any]:
        def loss(model: Any) -> jax.Array:
            return -(token_logprobs(model, tokens, mask=mask, dtype=dtype) * advantages).mean()

        updates, moments = optimizer.update(jax.grad(loss)(model), moments)
        return optax.apply_updates(model, updates), moments

    rows = len(PROMPTS) * GROUP
    sizes = {"max_model_len": 32, "kv_cache_tokens": 32 * rows, "max_num_seqs": rows, "max_num_batched_tokens": rows}
    with LLM(model, tokenizer=name, dtype=dtype, **sizes) as llm:
        for step in range(steps):
            results = llm.generate(PROMPTS, SamplingParams(n=GROUP, max_tokens=MAX_TOKENS, seed=step), use_tqdm=False)
            rewards = np.array([[reward(output.text) for output in result.outputs] for result in results])
            relative = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)

            # Padded to one shape, so `learn` compiles once. Only an output's tokens have an advantage.
            tokens, mask, advantages = (np.zeros((rows, 32), kind) for kind in (np.int32, bool, np.float32))
            texts = [(result.prompt_token_ids, output.token_ids) for result in results for output in result.outputs]
            for row, (prompt, output) in enumerate(texts):
                end = len(prompt) + len(output)
                tokens[row, :end], mask[row, :end] = prompt + output, True
                advantages[row, len(prompt) : end] = relative.flat[row]

            llm.sleep()  # the backward pass gets the cache's memory
            model, moments = learn(model, moments, tokens, mask, advantages)
            llm.update_weights(model)
            llm.wake_up()
            yield float(rewards.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--dtype", default="float32" if jax.default_backend() == "cpu" else "bfloat16")
    options = parser.parse_args()
    rewards = train(options.model, steps=options.steps, learning_rate=options.learning_rate, dtype=options.dtype)
    for step, mean in enumerate(rewards):
        print(f"step {step}: mean reward {mean:.3f}", flush=True)


if __name__ == "__main__":
    main()
