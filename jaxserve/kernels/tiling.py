"""Tile sizes for a shape and a card, and the launch that all the kernels share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from jaxserve.kernels import emulated, fp8_ptx, ptx, stream_ptx
from jaxserve.kernels.layouts import TILED, padded

KIB = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    hopper: bool  # else only Ampere's instructions are used
    interpret: bool
    sms: int
    smem: int  # the bytes that one block may have
    deterministic: bool = False  # a fused layer's sums are in one order for any number of tokens

    @property
    def ops(self) -> Any:
        return emulated if self.interpret else ptx

    @property
    def fp8_ops(self) -> Any:
        return emulated if self.interpret else fp8_ptx

    @property
    def stream_ops(self) -> Any:
        return emulated if self.interpret else stream_ptx

    def kernel(self, body: Callable[..., None], name: str, blocks: int, **options: Any) -> Callable[..., Any]:
        # The bodies place every barrier and choose every layout themselves.
        params = plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=options.pop("reduction_bytes", 0),
        )
        return plgpu.kernel(
            body,
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=params,
            kernel_name=name,
            interpret=plgpu.InterpretGPUParams() if self.interpret else None,
            **options,
        )


def find_target(implementation: str, interpret: bool, *, deterministic: bool = False) -> Target:
    """The default device's sizes. With no card: an H100's to lower for, and a few SMs to interpret."""
    device = jax.local_devices()[0]
    return Target(
        hopper=implementation == "hopper",
        interpret=interpret,
        sms=2 if interpret else getattr(device, "core_count", 132),
        smem=getattr(device, "shared_memory_per_block_optin", 227 * KIB),
        deterministic=deterministic,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # of queries in a block, packed as token * group + head
    keys: int  # in a step
    stages: int  # steps in shared memory at once
    blocks: int  # on the whole card at once


def aligned(x: Any) -> Any:
    """Makes XLA copy a slice. Else it passes a pointer into the whole array, and Mosaic refuses most such offsets."""
    return jax.tree.map(jax.lax.optimization_barrier, x)


def tiles(*shape: int, dtype: Any) -> Any:
    """Shared memory for `ptx.copy_rows`. The last two axes are rows and the head size."""
    if jnp.dtype(dtype).itemsize == 1:
        return plgpu.SMEM((*shape[:-1], padded(shape[-1], 128)), dtype)
    return plgpu.SMEM((*shape[:-1], padded(shape[-1])), dtype, transforms=TILED)


def decode_tiling(target: Target, dim: int, fp8: bool, *, rows: int = 64) -> Tiling:
    """Prefers two blocks on an SM, so that one loads while the other computes or changes sequence."""
    wide, raw = 2 * padded(dim), padded(dim, 128)
    for per_sm in (2, 1):
        for keys in (64,) if target.hopper else (64, 32, 16):
            # This many bytes of keys in flight for each block, and as many of values, measured fastest.
            flight = 8 * KIB if fp8 and target.hopper else 16 * KIB
            most = min(1 + -(-flight // (keys * (raw if fp8 else wide))), 4)
            for stages in range(most, 1, -1):
                size = rows * wide + 2 * keys * (wide + stages * raw if fp8 else stages * wide)
                if per_sm * (size + KIB) <= target.smem + KIB:  # the driver keeps 1 KiB for each block
                    return Tiling(rows=rows, keys=keys, stages=stages, blocks=per_sm * target.sms)
    raise AssertionError(f"head size {dim} does not fit in {target.smem} bytes of shared memory")


def prefill_tiling(target: Target, dim: int, fp8: bool) -> Tiling:
    if not target.hopper:
        return decode_tiling(target, dim, fp8, rows=128 if dim <= 128 else 64)
    return Tiling(rows=128 if dim <= 192 else 64, keys=128 if dim <= 128 else 64, stages=2, blocks=target.sms)
