"""A Llama's pass over whole texts, with no cache and in plain XLA, so that `jax.grad` goes through it.

The backward pass keeps only each layer's input. Attention's scores and the logits are made a slice at a time, and made
again on the way back.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.models.config import DTYPES
from jaxserve.models.layers import project
from jaxserve.models.llama import Layer, Llama
from jaxserve.models.rope import Rotation, rotate, rotation_at

_SLICE_VALUES = 2**27  # float32 scores or logits that exist at once, for each device: 512 MiB


def hidden_states(
    model: Llama, tokens: ArrayLike, *, mask: ArrayLike | None = None, dtype: DTypeLike | None = None
) -> Float[Array, "texts length hidden"]:
    """What `model.logits` reads, for each token of a batch of texts. Padding gets zeros.

    Args:
        tokens: `[texts, length]` ids. One that is outside the vocabulary gives NaN.
        mask: Of the same shape, and false or 0 for padding, which may be anywhere and takes no position.
        dtype: The type to compute in, by default the weights'. Gradients have the weights' type.
    """
    return _run(_states, model, tokens, mask, dtype)


def token_logprobs(
    model: Llama,
    tokens: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    temperature: float = 1.0,
) -> Float32[Array, "texts length"]:
    """Each token's logprob, given those before it. A text's first token and padding get 0.

    The logits are divided by `temperature`. The other arguments are those of `hidden_states`.
    """
    temperature = checks.number("temperature", temperature, 0, above_low=True)
    return _run(_logprobs, model, tokens, mask, dtype, temperature)


def _run(function: Callable[..., Array], model: Llama, tokens: Any, mask: Any, dtype: Any, *settings: float) -> Array:
    if not isinstance(model, Llama):
        checks.refuse("model", "a module from load_model", model)
    if model.quantization:
        raise InvalidInputError(f"a model with {model.quantization} weights has no gradient: load one of floats")
    tokens = jnp.asarray(tokens)
    mask = np.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InvalidInputError(f"tokens must be integers of shape [texts, length], got {tokens.dtype}{tokens.shape}")
    if mask.shape != tokens.shape:
        raise InvalidInputError(f"mask must have the shape of tokens, {tokens.shape}, got {mask.shape}")
    dtype = model.embedding.dtype if dtype is None else dtype
    name = checks.one_of("dtype", jnp.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype, DTYPES)
    return _padded(function, jnp.dtype(name), settings, model, tokens, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _padded(function: Any, dtype: jnp.dtype, settings: Any, model: Llama, tokens: Array, mask: Array) -> Array:
    """Moves each text's padding to its end, where causal attention hides it, and the results back."""

    def run(model: Llama, tokens: Array, mask: Array) -> Array:
        real = mask != 0
        order = jnp.argsort(~real, axis=1, stable=True)
        results = function(model, jnp.take_along_axis(jnp.where(real, tokens, 0), order, 1), dtype, *settings)
        results = jax.vmap(lambda row, places: row[places])(results, jnp.argsort(order, axis=1))
        return jnp.where(real.reshape(real.shape + (1,) * (results.ndim - 2)), results, 0)

    # On a mesh with explicit axes, each contraction would have to name its result's layout. XLA chooses them instead.
    for leaf in jax.tree.leaves((model, tokens)):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            by_text = NamedSharding(mesh, PartitionSpec(*jax.typeof(tokens).sharding.spec))
            with jax.sharding.use_abstract_mesh(mesh):
                return auto_axes(run, out_sharding=by_text)(model, tokens, mask)
    return run(model, tokens, mask)


def _states(model: Llama, tokens: Int[Array, "texts length"], dtype: jnp.dtype) -> Float[Array, "texts length hidden"]:
    x = model.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False).astype(dtype)
    rotation = rotation_at(jnp.arange(tokens.shape[1]), model.config.rope)
    for layer in model.layers:
        x = _layer(layer, x, rotation)
    return _cast(model.norm, dtype)(x)


def _logprobs(
    model: Llama, tokens: Int[Array, "texts length"], dtype: jnp.dtype, temperature: float
) -> Float32[Array, "texts length"]:
    # Widened here and narrowed in each slice, so that the slices' gradients are summed in float32.
    head = (model.embedding if model.head is None else model.head)[...].astype(jnp.float32)

    def score(states: Array, targets: Array) -> Array:
        logits = project(states.reshape(-1, states.shape[2]), head.astype(dtype), jnp.float32) / temperature
        chosen = jnp.take_along_axis(logits, targets.reshape(-1, 1), 1, mode="fill", wrap_negative_indices=False)
        return (chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)).reshape(targets.shape)

    scores = _in_slices(score, len(head), _states(model, tokens, dtype), jnp.roll(tokens, -1, axis=1))
    return jnp.pad(scores[:, :-1], ((0, 0), (1, 0)))


@jax.jit  # traced once for each size of window
@jax.checkpoint
def _layer(layer: Layer, x: Float[Array, "texts length hidden"], rotation: Rotation) -> Array:
    """`Layer.__call__`, with other attention."""
    layer, config, shape = _cast(layer, x.dtype), layer.config, x.shape
    x = x.reshape(-1, config.hidden_size)
    qkv = layer.qkv(layer.attention_norm(x)).reshape(*shape[:2], -1, config.head_dim)
    q, k, v = jnp.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], axis=2)
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = layer.q_norm(q), layer.k_norm(k)
    turn = jax.vmap(rotate, (0, None))
    x += layer.out(_attend(turn(q, rotation), turn(k, rotation), v, layer.window).reshape(len(x), -1))
    gate, up = jnp.split(layer.gate_up(layer.mlp_norm(x)), 2, axis=1)
    gated = jax.nn.silu(gate.astype(jnp.float32)) * up
    return (x + layer.down(gated.astype(x.dtype))).reshape(shape)


def _attend(
    q: Float[Array, "texts length heads dim"],
    k: Float[Array, "texts length kv_heads dim"],
    v: Float[Array, "texts length kv_heads dim"],
    window: int | None,
) -> Float[Array, "texts length heads dim"]:
    (texts, length, heads, dim), dtype = q.shape, q.dtype
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    multiply = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)  # as the head is

    def mix(queries: Array, positions: Array) -> Array:
        behind = positions[0, :, None] - jnp.arange(length)
        seen: Bool[Array, "queries keys"] = (behind >= 0) & (behind < (window or length))
        scores = multiply("tqhgd,tkhd->thgqk", queries, k.astype(dtype)) * dim**-0.5
        weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
        return multiply("thgqk,tkhd->tqhgd", weights.astype(dtype), v.astype(dtype)).astype(dtype)

    grouped = q.reshape(texts, length, k.shape[2], -1, dim)
    return _in_slices(mix, heads * length, grouped, jnp.arange(length)[None]).reshape(q.shape)


def _in_slices(function: Callable[..., Array], width: int, *arrays: Array) -> Array:
    """Maps over runs of positions, of which each text's makes `width` values. No text is moved off its device."""
    texts, length = arrays[0].shape[:2]
    devices = max(jax.typeof(arrays[0]).sharding.mesh.size, 1)
    count = -(-length // max(devices * _SLICE_VALUES // (texts * width), 1))
    size = -(-length // count)

    def sliced(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, count * size - length)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(len(array), count, size, *array.shape[2:]).swapaxes(0, 1)

    results = lax.map(lambda parts: jax.checkpoint(function)(*parts), tuple(map(sliced, arrays)))
    return results.swapaxes(0, 1).reshape(texts, count * size, *results.shape[3:])[:, :length]


def _cast[M](module: M, dtype: jnp.dtype) -> M:
    return jax.tree.map(lambda weight: weight.astype(dtype), module)
