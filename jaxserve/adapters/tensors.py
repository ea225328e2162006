"""Reads a safetensors file that a training run may be writing over.

The library maps the file, and a mapped file that is cut short kills the process.
"""

import math
import os
from typing import Annotated, BinaryIO

import ml_dtypes
import msgspec
import numpy as np

from jaxserve.errors import InvalidInputError

FLOATS = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
_MOST_HEADER_BYTES = 4 << 20  # some 25,000 tensors


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[int, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[int, int]


class TensorFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._start = 8 + int.from_bytes(file.read(8), "little")
        if self._start > min(self._size, _MOST_HEADER_BYTES):
            raise self._damaged()
        try:
            header = msgspec.json.decode(file.read(self._start - 8), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            self.entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
        except (ValueError, RecursionError) as error:
            raise self._damaged() from error
        # Or tensors that overlap could have the same bytes read thousands of times.
        spans = (entry.data_offsets for entry in self.entries.values())
        if sum(abs(end - begin) for begin, end in spans) > self._size - self._start:
            raise self._damaged()

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        if entry.dtype not in FLOATS:
            raise InvalidInputError(f"{name:.200} has the type {entry.dtype:.40}, which is none of {', '.join(FLOATS)}")
        dtype, (begin, end) = FLOATS[entry.dtype], entry.data_offsets
        fits = 0 <= begin < end <= self._size - self._start and end - begin == math.prod(entry.shape) * dtype.itemsize
        if not fits or min(entry.shape, default=1) < 1:
            raise self._damaged()
        values = np.empty(end - begin, np.uint8)
        self._file.seek(self._start + begin)
        if self._file.readinto(values.data) != len(values):  # type: ignore[attr-defined]
            raise self._damaged()
        return values.view(dtype).reshape(entry.shape)

    def _damaged(self) -> InvalidInputError:
        name = os.path.basename(self._file.name)
        return InvalidInputError(f"{name} is cut off or damaged. Copy it again; in a git clone, run `git lfs pull`")
