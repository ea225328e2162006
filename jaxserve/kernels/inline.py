"""The means to write PTX inside a Pallas kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm, vector

from jaxserve.kernels.layouts import TILED

SCALAR, PLAIN, SWIZZLED = plgpu.Layout.WG_SPLAT(()), plgpu.RefType(), plgpu.RefType(TILED)
# From JAX 0.12 a reference counts as written unless it says otherwise, and an input may not be.
INPUT = plgpu.RefType(**{"write": False} if hasattr(PLAIN, "write") else {})  # type: ignore[arg-type]


def asm(ptx: str, *args: ir.Value, results: int = 0) -> list[Any]:
    """Results are 32-bit words, and are numbered before the arguments."""
    word = ir.IntegerType.get_signless(32)
    constraints = ["=r"] * results + ["r" if arg.type == word else "l" for arg in args]
    kind = llvm.StructType.get_literal([word] * results) if results > 1 else word
    out = llvm.inline_asm(
        kind if results else ir.Type.parse("!llvm.void"),
        list(args), "{ .reg .pred p; " + ptx + " }", ",".join(constraints), has_side_effects=True,
    )  # fmt: skip
    return [llvm.extractvalue(word, out, [i]) for i in range(results)] if results > 1 else [out]


class Word:
    """One unsigned integer in each thread."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @staticmethod
    def _operator(op: str) -> Callable[["Word", "Word | int"], "Word"]:
        def apply(self: "Word", other: "Word | int") -> "Word":
            right = other.value if isinstance(other, Word) else mgpu.c(other, self.value.type)
            return Word(ir.Operation.create(f"arith.{op}", [self.value.type], [self.value, right]).result)

        return apply

    __add__, __mul__, __floordiv__ = _operator("addi"), _operator("muli"), _operator("divui")
    __mod__, __xor__ = _operator("remui"), _operator("xori")

    def widened(self) -> "Word":
        return Word(llvm.zext(ir.IntegerType.get_signless(64), self.value))


def thread() -> Word:
    return Word(ir.Operation.create("arith.index_castui", [word_type()], [gpu.thread_id(gpu.Dimension.x)]).result) % 128


def word_type() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def shared_address(ref: ir.Value) -> Word:
    return Word(llvm.ptrtoint(word_type(), mgpu.utils.memref_ptr(ref)))


def global_address(ref: ir.Value, row: Word, pitch: int, offset: Word | None = None) -> Word:
    address = Word(llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))) + row.widened() * pitch
    return address if offset is None else address + offset.widened()


def words_of(register: ir.Value) -> list[Any]:
    if not isinstance(register.type, ir.VectorType):
        return [register]
    count = mgpu.bitwidth(register.type) // 32
    words = vector.bitcast(ir.VectorType.get((count,), word_type()), register)
    return [vector.extract(words, [], [i]) for i in range(count)]


def each(array: mgpu.FragmentedArray) -> Iterator[Word]:
    return (Word(word) for register in array.registers.flat for word in words_of(register))


def array_of(registers: Sequence[Sequence[ir.Value]], like: plgpu.ShapeDtypeStruct) -> mgpu.FragmentedArray:
    layout = like.layout.to_mgpu()
    kind = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(like.dtype))
    flat = np.empty(len(registers), object)
    for i, words in enumerate(registers):
        flat[i] = vector.bitcast(kind, vector.from_elements(ir.VectorType.get((len(words),), word_type()), words))
    return mgpu.FragmentedArray(
        _registers=flat.reshape(layout.registers_shape(like.shape)),
        _layout=layout,
        _is_signed=mgpu.utils.is_signed(like.dtype),
    )


def inline(*args: tuple[Any, Any], result: plgpu.ShapeDtypeStruct | None = None) -> Callable[[Callable], Any]:
    """Runs the decorated function at once on (value, type) pairs, and binds its name to the result."""
    values, types = zip(*args, strict=True) if args else ((), ())
    return lambda body: plgpu.inline_mgpu(arg_types=types, return_type=result)(body)(*values)


def emit(ptx: str) -> None:
    @inline()
    def _(_ctx: Any) -> None:
        asm(ptx)
