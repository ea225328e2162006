"""What the two ways to run a layer's work share: buffers that are named before they exist, and launches over them."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.kernels.fused import rowwise
from jaxserve.kernels.fused.rowwise import CUT, Input, Sums
from jaxserve.kernels.layouts import PIECE
from jaxserve.kernels.low_rank import LowRank
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tiling import Target, aligned


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array that one launch will write."""

    shape: tuple[int, ...]
    dtype: Any
    value: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Buffer) else x


class Work(abc.ABC):
    def __init__(self, target: Target, tokens: int, dtype: Any) -> None:
        self.target, self.tokens, self.dtype = target, tokens, dtype

    @abc.abstractmethod
    def each_task(self, function: Callable[..., Any], count: int, idle: int = 0, **operands: Any) -> None:
        """Runs a function of `rowwise`. The last `idle` blocks have nothing else to do meanwhile."""

    def each_token(self, function: Callable[..., Any], **operands: Any) -> None:
        self.each_task(function, self.tokens, **operands)

    @abc.abstractmethod
    def project(self, matrix: Matrix, x: Input, columns: int = CUT) -> Sums: ...

    @abc.abstractmethod
    def gated(self, matrix: Matrix, x: Input, reader: Matrix) -> Input:
        """SwiGLU of the projection, as an input for `reader`."""

    def finish(self, *results: Any) -> tuple[Any, ...]:
        """Their values, then the counters for the next launch."""
        return *map(value_of, results), None

    def buffer(self, size: int, columns: int = CUT, dtype: Any = None) -> Buffer:
        """With `size` elements for each token."""
        return Buffer((self.tokens * size // columns, columns), dtype or self.dtype)

    def input_of(self, matrix: Matrix) -> Input:
        x = self.buffer(matrix.inputs, dtype=matrix.input_type(self.dtype))
        if not matrix.fp8:
            return Input(x)
        unrounded = matrix.low_rank and self.buffer(matrix.inputs)
        return Input(x, Buffer((self.tokens,), jnp.float32), matrix.input_scale, unrounded)

    def rounded_for(self, matrix: Matrix, x: Any) -> Input:
        if not matrix.fp8:
            return Input(x)
        to = self.input_of(matrix)
        self.each_token(rowwise.quantize, x=x, to=to._replace(unrounded=None))
        return to._replace(unrounded=matrix.low_rank and x)

    def own_runs(self, low_rank: LowRank, sums: Sums, idle: int = 0) -> Buffer:
        """The input of the adapters' second matrix, from the product with their first."""
        to = self.buffer(len(low_rank.a))
        operands = {"sums": sums, "slots": aligned(low_rank.slots), "run": low_rank.run, "to": to}
        self.each_task(rowwise.keep_own, -(-to.shape[0] // PIECE), idle, **operands)
        return to

    def launch(self, body: Callable[..., None], name: str, blocks: int, operands: Any, **options: Any) -> None:
        """`body` gets `operands` with references for arrays, and then its scratch. It must fill the new buffers."""
        leaves, tree = jax.tree.flatten(operands)
        distinct = {id(leaf): leaf for leaf in leaves if not isinstance(leaf, jax.Ref)}
        new = [leaf for leaf in distinct.values() if value_of(leaf) is None]
        given = [leaf for leaf in distinct.values() if value_of(leaf) is not None]

        def bound(inputs: list[Any], outputs: list[Any], *scratch: Any) -> None:
            refs = dict(zip(map(id, given + new), [*inputs, *outputs], strict=True))
            body(jax.tree.unflatten(tree, [refs.get(id(leaf), leaf) for leaf in leaves]), *scratch)

        types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in new]
        kernel = self.target.kernel(bound, name, blocks, out_type=(types,), reduction_bytes=512, **options)
        for buffer, value in zip(new, kernel([value_of(leaf) for leaf in given])[0], strict=True):
            buffer.value = value
