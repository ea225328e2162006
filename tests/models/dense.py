"""The tiny checkpoint's logits in float64 NumPy, with no cache, batch or code of the product's."""

import json

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file
from scipy import special


class Dense:
    """The parts of a Llama, over a folder's tensors. `multiply` does the matmuls inside the layers."""

    def __init__(self, folder, multiply=lambda x, weight: x @ weight.T):
        self.config, self.multiply = json.loads((folder / "config.json").read_bytes()), multiply
        self.weights = {name: x.astype(np.float64) for name, x in load_file(folder / "model.safetensors").items()}

    def norm(self, x, name):
        scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x * scale * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        return self.multiply(x, self.weights[f"{name}.weight"])

    def layer(self, x, h, at):
        """`h` is the input of attention, and `x` the residual."""
        heads, count = self.config["num_attention_heads"], len(x)
        dim = self.config["hidden_size"] // heads
        turn = np.exp(1j * np.arange(count)[:, None, None] * self.config["rope_theta"] ** -np.arange(0, 1, 2 / dim))

        def rotate(x):
            turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn
            return np.concatenate([turned.real, turned.imag], -1)

        q, k, v = (self.linear(h, f"{at}.self_attn.{n}_proj").reshape(count, -1, dim) for n in "qkv")
        k, v = (y.repeat(heads // y.shape[1], axis=1) for y in (rotate(k), v))
        scores = np.where(np.tri(count), np.einsum("qhd,khd->hqk", rotate(q), k) / dim**0.5, -np.inf)
        mixed = np.einsum("hqk,khd->qhd", special.softmax(scores, -1), v).reshape(count, -1)
        x = x + self.linear(mixed, f"{at}.self_attn.o_proj")
        h = self.norm(x, f"{at}.post_attention_layernorm")
        gate, up = (self.linear(h, f"{at}.mlp.{n}_proj") for n in ("gate", "up"))
        return x + self.linear(gate * special.expit(gate) * up, f"{at}.mlp.down_proj")

    def states(self, tokens):
        """Each layer's input, then the hidden state that the head reads."""
        states = [self.weights["model.embed_tokens.weight"][tokens]]
        for at in (f"model.layers.{layer}" for layer in range(self.config["num_hidden_layers"])):
            states.append(self.layer(states[-1], self.norm(states[-1], f"{at}.input_layernorm"), at))
        return [*states[:-1], self.norm(states[-1], "model.norm")]

    def logits(self, tokens):
        return self.states(tokens)[-1] @ self.weights["lm_head.weight"].T


def dense_logits(folder, tokens, *multiply):
    return Dense(folder, *multiply).logits(tokens)
