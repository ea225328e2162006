"""A batch row's `lora_task_id`, and the weights that its first use brings. The engine keeps them for all front ends."""

from jaxserve import checks
from jaxserve.adapters import tensorrt
from jaxserve.engine.client import EngineClient
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.calls import Row

_TENSORS = ("lora_weights", "lora_config")


def adapter_name(row: Row) -> str | None:
    if (given := [name for name in _TENSORS if name in row]) and (len(given) == 1 or "lora_task_id" not in row):
        raise InvalidInputError("the first use of an adapter needs lora_task_id, lora_weights and lora_config together")
    if "lora_task_id" not in row:
        return None
    return tensorrt.task_name(checks.integer("lora_task_id", row["lora_task_id"], 0, 2**64 - 1))


async def load_adapter(client: EngineClient, row: Row, name: str | None) -> None:
    if name is not None and "lora_weights" in row:
        await client.load_adapter_tensors(name, *(row[tensor] for tensor in _TENSORS))
