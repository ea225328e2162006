"""Adapters as TensorRT-LLM has them: Triton's `lora_weights` and `lora_config`, in a request or in .npy files."""

import math
import os
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from jaxserve import checks
from jaxserve.adapters.adapter import Adapter, Base, Factors, Place
from jaxserve.adapters.tensors import FLOATS
from jaxserve.errors import InvalidInputError

WEIGHTS, CONFIG = "model.lora_weights.npy", "model.lora_config.npy"
MOST_BYTES = 1 << 30
_TASK = "lora_task_id "
# By module id. The one named mlp_gate, 7, is transformers' up_proj, and mlp_h_to_4h, 5, is its gate_proj.
_TARGETS = {0: ("q", "k", "v"), 1: ("q",), 2: ("k",), 3: ("v",), 4: ("o",), 5: ("gate",), 6: ("down",), 7: ("up",)}
_JOINED_TARGETS = _TARGETS | {5: ("up", "gate")}  # the converter swaps the halves of Phi-3's gate_up_proj


def task_name(task_id: int) -> str:
    return f"{_TASK}{task_id}"


def is_task(name: str) -> bool:
    return name.startswith(_TASK)


def prefetched(folder: str | os.PathLike[str]) -> dict[str, str]:
    """The `lora_modules` for a `lora_prefetch_dir`, whose folders are named by their task ids."""
    try:
        tasks = sorted(path for path in Path(folder).iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError as error:
        raise InvalidInputError(f"lora_prefetch_dir {folder} cannot be read: {error.strerror}") from error
    modules: dict[str, str] = {}
    for path in tasks:
        if not (path.name.isascii() and path.name.isdigit()) or task_name(int(path.name)) in modules:
            checks.refuse("each folder in lora_prefetch_dir", "named by a task id of its own", path.name)
        modules[task_name(int(path.name))] = str(path.absolute())
    return modules


def read(folder: Path, base: Base) -> Adapter:
    weights, config = (_load(folder / file) for file in (WEIGHTS, CONFIG))
    return from_tensors(weights.view(FLOATS["BF16"]) if weights.dtype == "V2" else weights, config, base)


def checked(
    weights: np.ndarray, config: np.ndarray
) -> tuple[Float[np.ndarray, "rows width"], Int[np.ndarray, "rows 3"]]:
    """All that can be checked without the model."""
    weights, config = (array[0] if array.ndim == 3 and len(array) == 1 else array for array in (weights, config))
    if weights.dtype not in FLOATS.values():
        checks.refuse("the type of lora_weights", "float16, bfloat16 or float32", weights.dtype.name)
    if config.dtype.kind not in "iu":
        checks.refuse("the type of lora_config", "an integer's", config.dtype.name)
    if config.ndim != 2 or config.shape[1] not in (3, 4) or not 0 < len(config) <= 2**14:
        checks.refuse("the shape of lora_config", f"[rows, 3], with 1 to {2**14} rows", list(config.shape))
    if config[:, 3:].any():
        raise InvalidInputError("the fourth column of lora_config asks for DoRA, which is not supported")
    if weights.ndim != 2 or len(weights) != len(config) or not weights.size:
        checks.refuse("the shape of lora_weights", f"[{len(config)}, width], as lora_config", list(weights.shape))
    if weights.nbytes > MOST_BYTES:
        raise InvalidInputError(f"lora_weights may have at most {MOST_BYTES >> 20} MiB")
    return weights, config[:, :3]


def from_tensors(weights: np.ndarray, config: np.ndarray, base: Base) -> Adapter:
    """A row of `config` is a module, a layer and a rank. That of `weights` is a, then b times the scale, then zeros."""
    weights, config = checked(weights, config)
    factors: dict[Place, Factors] = {}
    for index, (row, (module, layer, rank)) in enumerate(zip(weights, config.tolist(), strict=True)):
        what = f"row {index} of lora_config"
        if (targets := (_JOINED_TARGETS if base.joined else _TARGETS).get(module)) is None:
            checks.refuse(f"the module in {what}", "from 0 to 7, since no other is supported", module)
        a, b = base.shapes(what, layer, targets, checks.integer(f"the rank in {what}", rank, 1))
        middle, end = math.prod(a), math.prod(a) + math.prod(b)
        if len(row) < end or row[end:].any():
            raise InvalidInputError(
                f"it was made for another model: row {index} of lora_weights must be {end} values, then only zeros"
            )
        for place, part in base.split(layer, targets, (row[:middle].reshape(a), row[middle:end].reshape(b), 1.0)):
            if factors.setdefault(place, part) is not part:
                raise InvalidInputError(f"{what} is the second for {place[1]}_proj of layer {layer}")
    return Adapter.of(factors)


def _load(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InvalidInputError(f"it has no file {path.name}")
    if path.stat().st_size > MOST_BYTES + (1 << 16):
        raise InvalidInputError(f"{path.name} may have at most {MOST_BYTES >> 20} MiB")
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError:
        raise
    except Exception as error:  # the header is a Python literal, and NumPy passes on whatever reading that raises
        raise InvalidInputError(f"{path.name} is cut off or damaged ({error!s:.300})") from error
