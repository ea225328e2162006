"""A projection of a quantised checkpoint: the tensors that its format stores, and how they become our weight type's.

No level or scale changes. Four-bit levels stay packed, so a matrix needs only a few times its stored size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float32, Int, Int32, UInt8, UInt32

from jaxserve.errors import CheckpointError
from jaxserve.models.quant import GROUP_SIZES
from jaxserve.models.schemes import Scheme
from jaxserve.models.weights import TYPES, Tensor, read_tensors

# By packing: the names of the levels, the scales, the zero points, and each input's group.
_NAMES = {
    None: ("weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "rows": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "gptq": ("qweight", "scales", "qzeros", "g_idx"),
    "awq": ("qweight", "scales", "qzeros", "g_idx"),
}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight neighbouring outputs
_ADVICE = "Check that config.json belongs to these weights, or download the checkpoint again."


@dataclass(frozen=True)
class Projection:
    scheme: Scheme
    quantization: str  # the weight type that it becomes
    tensors: Mapping[str, Tensor]
    module: str  # its tensors' prefix, with the dot
    outputs: int
    inputs: int

    @cached_property
    def names(self) -> tuple[str, ...]:
        levels, scale, zero, groups = (self.module + name for name in _NAMES[self.scheme.packing])
        # Despite its name, the scale of an FP8 block multiplies.
        return levels, scale + "_inv" if scale + "_inv" in self.tensors else scale, zero, groups

    @property
    def _bits(self) -> int:
        return 4 if self.scheme.levels == "int4" else 8

    @property
    def _by_column(self) -> bool:
        """Whether its tensors have the outputs on their last axis."""
        return self.scheme.packing in ("awq", "gptq")

    @property
    def _scales(self) -> tuple[int, int]:
        return -(-self.outputs // self.scheme.block), -(-self.inputs // (self.scheme.group or self.inputs))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that it must have, or has and may."""
        (levels, scale, zero, groups), (rows, count), each = self.names, self._scales, 32 // self._bits
        shapes: dict[str, tuple[int, ...]] = {
            levels: {
                None: (self.outputs, self.inputs),
                "rows": (self.outputs, self.inputs // each),
                "gptq": (self.inputs // each, self.outputs),
                "awq": (self.inputs, self.outputs // each),
            }[self.scheme.packing],
            scale: (count, rows) if self._by_column else (rows, count),
        }
        # One scale a row, or one for the matrix, comes in any of these shapes.
        if count == 1 and scale in self.tensors and self.tensors[scale].shape in ((), (1,), (1, 1), (rows,)):
            shapes[scale] = self.tensors[scale].shape
        if self._by_column:
            shapes[zero] = count, self.outputs // each
        elif zero in self.tensors or not self.scheme.symmetric:
            packed = zero in self.tensors and self.tensors[zero].dtype == "I32"
            shapes[zero] = (-(-rows // each), count) if packed else shapes[scale]
        if groups in self.tensors or self.scheme.ordered:
            shapes[groups] = (self.inputs,)
        return shapes

    def unused(self) -> set[str]:
        """Its shape, and the settings for rounding activations, which `Source` reads if they are FP8."""
        inputs = ("input_scale", "input_zero_point") if self.scheme.activations else ()
        return {self.module + name for name in ("weight_shape", *inputs)}

    @cached_property
    def _groups(self) -> Int[np.ndarray, " inputs"]:
        """Each input's."""
        name, plain = self.names[3], np.arange(self.inputs, dtype=np.int32) // (self.scheme.group or self.inputs)
        if name not in self.tensors:
            return plain
        groups = self._read(name, jnp.int32)
        if not self.scheme.ordered and (groups == -1).all():  # as compressed-tensors made it, and never filled it
            return plain
        if not np.array_equal(np.sort(groups), plain):
            raise CheckpointError(
                f"{name} in {self.tensors[name].path} does not give each group {self.scheme.group or self.inputs} "
                f"inputs. {_ADVICE}"
            )
        return groups

    @property
    def shuffled(self) -> bool:
        return bool((np.diff(self._groups) < 0).any())

    @cached_property
    def order(self) -> Int32[np.ndarray, " inputs"]:
        """The inputs, group by group."""
        return np.argsort(self._groups, kind="stable").astype(np.int32)

    def read(self) -> dict[str, np.ndarray]:
        """The fields of the weight type, with the columns in `order`."""
        size = GROUP_SIZES.get(self.quantization, self.inputs)
        held = np.arange(0, self.inputs, size) // (self.scheme.group or self.inputs)  # the stored group of each of ours
        scale, zero = (self._per_row(values)[:, held] for values in (self._read_scale(), self._read_zero()))
        fields = {"weight": self._read_levels(), "weight_scale": scale}
        if self.scheme.levels == "int4":
            return fields | {"weight_zero_point": (zero + 8).astype(np.uint8)}
        if self.quantization.startswith("int8_g"):
            return fields | {"weight_zero_point": zero.astype(np.int8)}
        if zero.any():
            name = self.names[2]
            raise CheckpointError(f"{name} in {self.tensors[name].path} is not that of symmetric weights. {_ADVICE}")
        return fields

    def _per_row(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self._scales)[np.arange(self.outputs) // self.scheme.block]

    def _read(self, name: str, dtype: DTypeLike) -> np.ndarray:
        return read_tensors(self.tensors, [name], jnp.dtype(dtype)).reshape(self.tensors[name].shape)

    def _read_scale(self) -> Float32[np.ndarray, "rows groups"]:
        scale = self._read(self.names[1], jnp.float32)
        return (scale.T if self._by_column else scale).reshape(-1, self._scales[1])

    def _read_zero(self) -> Int[np.ndarray, "rows groups"]:
        """As a signed level: the middle of the range is 0."""
        name, bits = self.names[2], self._bits
        if name not in self.tensors:
            return np.zeros((1, 1), np.int8)
        if not self._by_column and self.tensors[name].dtype != "I32":
            return self._read(name, TYPES.get(self.tensors[name].dtype, TYPES["I8"])).reshape(-1, self._scales[1])
        words = self._read(name, jnp.int32).view(np.uint32)
        if self.scheme.lowered == "word":
            words += 0xFFFFFFFF // (2**bits - 1)  # a 1 in each place
        places = np.array(_AWQ_PLACES if self.scheme.packing == "awq" else range(32 // bits), np.uint32)
        zero = (words if self._by_column else words.T)[..., None] >> bits * places
        zero = (zero + (self.scheme.lowered == "each") & 2**bits - 1).astype(np.int16) - 2 ** (bits - 1)
        return zero.reshape(len(zero), -1).T[: self._scales[0]]

    def _read_levels(self) -> np.ndarray:
        name, packing = self.names[0], self.scheme.packing
        if packing is None:
            levels = self._read(name, jnp.int8 if self.scheme.levels == "int8" else jnp.float8_e4m3fn)
        else:
            words = self._read(name, jnp.int32).view(np.uint32)
            words = _from_awq(words) if packing == "awq" else words.T if packing == "gptq" else words
            if self._bits == 4:
                return _as_bytes(_reordered(words, self.order) if self.shuffled else words)
            levels = (_as_bytes(words) ^ 128).view(np.int8)
        return levels.take(self.order, axis=1) if self.shuffled else levels


def _as_bytes(words: UInt32[np.ndarray, "outputs n"]) -> UInt8[np.ndarray, "outputs 4*n"]:
    return np.ascontiguousarray(words).view(np.uint8)


def _from_awq(words: UInt32[np.ndarray, "inputs outputs/8"]) -> UInt32[np.ndarray, "outputs inputs/8"]:
    """Transposes each square of 8 by 8 levels in place, by swapping the corners of ever smaller squares."""
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.reshape(-1, 2, side, words.shape[1]).swapaxes(0, 1)
        difference = (upper >> 4 * side ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * side
    squares = words.reshape(-1, 8, words.shape[1])[:, _AWQ_PLACES]
    return squares.transpose(2, 1, 0).reshape(-1, len(squares))


def _reordered(words: UInt32[np.ndarray, "outputs n"], order: Int32[np.ndarray, " 8*n"]) -> np.ndarray:
    columns = np.ascontiguousarray(words.T)  # so that whole rows are gathered
    result = np.zeros_like(columns)
    for place, inputs in enumerate(order.astype(np.uint32).reshape(-1, 8).T):
        result |= (columns[inputs // 8] >> inputs[:, None] % 8 * 4 & 15) << 4 * place
    return result.T
