"""The fused layer's widest launches go through ptxas, which refuses some code that lowers. It needs no card."""

import functools

import jax
import pytest
from jax.experimental import topologies

from jaxserve.kernels.tiling import find_target
from tests.kernels import test_layer

pytestmark = [pytest.mark.slow, pytest.mark.cuda_plugin]

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""


def on_an_h100(arrays):
    """Their shapes, for which JAX compiles as it would with that card."""
    cards = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    on_card = jax.NamedSharding(jax.sharding.Mesh(cards, "card"), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), arrays)


@pytest.mark.parametrize(("deterministic", "tokens"), [(False, 128), (True, 2048)])
@pytest.mark.parametrize("quantization", [None, "fp8", "int8", "int4"])
def test_a_fused_layer(quantization, deterministic, tokens):
    case = test_layer.Case(quantization, tokens, 128, 128, 2, bias=True, slots=2)
    shapes = on_an_h100(test_layer.Layer(case).operands())
    target = find_target("hopper", False, deterministic=deterministic)
    compiled = jax.jit(functools.partial(test_layer.run, target=target)).lower(shapes).compile()
    assert "mosaic_gpu" in compiled.as_text()
