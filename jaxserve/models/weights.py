"""Lists, checks and reads the tensors of a checkpoint, on the host."""

import abc
import json
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub.utils import are_progress_bars_disabled
from rich import progress
from rich.console import Console

from jaxserve.errors import CheckpointError

# For each of a model's weights, the names and shapes of the tensors that are stacked along axis 0 to make it.
type Layout = dict[str, dict[str, tuple[int, ...]]]

FLOATS = {"BF16": jnp.dtype(jnp.bfloat16), "F16": jnp.dtype(jnp.float16), "F32": jnp.dtype(jnp.float32)}
_INTEGERS = {"I8": jnp.dtype(jnp.int8), "U8": jnp.dtype(jnp.uint8), "I32": jnp.dtype(jnp.int32)}
TYPES = FLOATS | _INTEGERS | {"F8_E4M3": jnp.dtype(jnp.float8_e4m3fn)}
# Each reader holds one weight in host memory. Several keep a disk and the link to the device busy.
_READERS = 8


@dataclass(frozen=True)
class Tensor(abc.ABC):
    """A tensor that has not been read yet."""

    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @abc.abstractmethod
    def read_into(self, values: np.ndarray) -> None:
        """Fills a flat array of the tensor's own type and size."""

    def read(self) -> np.ndarray:
        values = np.empty(math.prod(self.shape), TYPES[self.dtype])
        self.read_into(values)
        return values.reshape(self.shape)

    def view(self) -> np.ndarray:
        """As `read`. Where the format allows, only what is taken from the array is read."""
        return self.read()


@dataclass(frozen=True)
class _SafeTensor(Tensor):
    offset: int

    def read_into(self, values: np.ndarray) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise CheckpointError(f"{self.path} was cut off while it was being read. Download it again.")

    def view(self) -> np.ndarray:
        try:
            return np.memmap(self.path, TYPES[self.dtype], "r", self.offset, self.shape)
        except ValueError:
            raise CheckpointError(f"{self.path} was cut off while it was being read. Download it again.") from None


def list_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in _read_header(path).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}. Save the checkpoint again.")
            tensors[name] = tensor
    return tensors


def _read_header(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It gives no offsets, which reading straight into a stacked weight needs."""
    try:
        with path.open("rb") as file, safetensors.safe_open(path, "numpy") as checked:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
            entries = {name: header[name] for name in checked.offset_keys()}
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or damaged ({error}). Delete it and download it again; in a git clone, "
            "run `git lfs pull`."
        ) from error
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error
    return {
        name: _SafeTensor(path, entry["dtype"], tuple(entry["shape"]), 8 + size + entry["data_offsets"][0])
        for name, entry in entries.items()
    }


def check_tensors(checkpoint: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises unless the tensors are exactly these, so that a bad checkpoint fails before it loads."""
    advice = "Check that config.json belongs to these weights, or download the checkpoint again."
    if missing := [name for name in shapes if name not in tensors]:
        raise CheckpointError(f"{checkpoint} lacks the tensor {_first(missing)}. {advice}")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{name} in {tensors[name].path} has the shape {list(tensors[name].shape)}, "
                f"but config.json implies {list(shape)}. {advice}"
            )
    if extra := [name for name in tensors if name not in shapes]:
        raise CheckpointError(f"{checkpoint} has the tensor {_first(extra)} that its model does not use. {advice}")


def _first(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def read_tensors(tensors: Mapping[str, Tensor], names: Iterable[str], dtype: jnp.dtype) -> np.ndarray:
    """The named tensors, flat and end to end. One that has the type already is read in place, with no copy."""
    sizes = {name: math.prod(tensors[name].shape) for name in names}
    joined = np.empty(sum(sizes.values()), dtype)
    for name, part in zip(sizes, np.split(joined, np.cumsum(list(sizes.values()))[:-1]), strict=True):
        tensor = tensors[name]
        if tensor.dtype in TYPES and TYPES[tensor.dtype] == dtype:
            tensor.read_into(part)
        elif tensor.dtype in FLOATS and dtype in FLOATS.values():
            part[:] = tensor.read().ravel()
        else:
            raise CheckpointError(
                f"{name} in {tensor.path} has the type {tensor.dtype}, which cannot be read as {dtype}. Choose a "
                "bfloat16, float16 or float32 checkpoint, or a quantised one whose quantization_config describes it."
            )
    return joined


def stacked_shape(parts: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    shapes = list(parts.values())
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def read_each[T](layout: Layout, tensors: Mapping[str, Tensor], read: Callable[[str], T]) -> dict[str, T]:
    """Calls `read` for each of the layout's weights, a few at once, and shows the progress."""
    columns = (progress.TextColumn("Loading weights"), progress.BarColumn(), progress.DownloadColumn())
    sizes = {weight: sum(_stored_bytes(tensors[name]) for name in parts) for weight, parts in layout.items()}

    def read_and_count(weight: str) -> T:
        value = read(weight)
        bar.advance(task, sizes[weight])
        return value

    with (
        progress.Progress(
            *columns, console=Console(stderr=True), redirect_stdout=False, disable=are_progress_bars_disabled()
        ) as bar,
        ThreadPoolExecutor(_READERS) as readers,
    ):
        task = bar.add_task("", total=sum(sizes.values()))
        return dict(zip(layout, readers.map(read_and_count, layout), strict=True))


def _stored_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * (TYPES[tensor.dtype].itemsize if tensor.dtype in TYPES else 1)
