"""Keeps compiled programs on disk, so that a later start neither traces nor compiles them."""

import contextlib
import errno
import hashlib
import importlib
import logging
import os
import pickle
import platform
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

from jaxserve import xla_flags
from jaxserve.errors import InvalidInputError
from jaxserve.parallel import mesh as meshes

logger = logging.getLogger("jaxserve")

_UNKEPT = "Compiled programs could not be kept in %s, so the next start compiles them again: %s"
_HEADER = b"jaxserve program 1\n"  # then a SHA-256 of the key and the body, then the body
# Read at import, so that it is of the code that runs, even if the package is upgraded meanwhile.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


class ProgramStore:
    """A file's name is a hash of all that its program depends on, so a stale file is never opened.

    The files hold machine code, in JAX's own pickled form. Hence the folder must be the user's alone.
    """

    def __init__(self, folder: str, model: object) -> None:
        self._folder = Path(folder).expanduser()
        self._has_folder = _make_private(self._folder, folder)
        self._warned = threading.Lock()  # taken for good by the first thread that cannot save
        if jax.default_backend() == "gpu":  # a loaded kernel needs the run time that tracing it would have set up
            importlib.import_module("jax.experimental.mosaic.gpu")
        elif jax.config.jax_compilation_cache_dir:  # a CPU program that came from there is saved without its code
            raise InvalidInputError("on a CPU, compile_cache_dir cannot be used beside JAX_COMPILATION_CACHE_DIR")
        mesh = meshes.current()
        self._devices = list(mesh.devices.flat) if mesh else jax.devices()[:1]
        self._context = repr((_surroundings(), model, mesh and mesh.device_ids.tolist()))
        self._setting_names = sorted(jax.config.values)  # later imports add more

    def key(self, *program: object) -> str:
        """Call it where the program is lowered: JAX's settings may differ by thread and by moment."""
        values = jax.config.values
        settings = [(name, repr(values[name])) for name in self._setting_names]
        return hashlib.sha256(repr((self._context, settings, program)).encode()).hexdigest()

    def load(self, key: str) -> jax.stages.Compiled | None:
        path = self._folder / key
        if not (self._has_folder and path.exists()):
            return None
        try:
            stored = path.read_bytes()
            body = stored[len(_HEADER) + hashlib.sha256().digest_size :]
            if stored != _sealed(key, body):
                raise ValueError("it is damaged")
            code, inputs, outputs = pickle.loads(body)
            return serialize_executable.deserialize_and_load(code, inputs, outputs, execution_devices=self._devices)
        except Exception as error:  # whatever the cause, compiling gives the right program
            logger.warning("The compiled program %s is rebuilt: %s", path, error)
            with contextlib.suppress(OSError):  # now, since there may be no room for the one that replaces it
                path.unlink()
            return None

    def save(self, key: str, compiled: jax.stages.Compiled) -> None:
        if not self._has_folder:
            return
        stored = _sealed(key, pickle.dumps(serialize_executable.serialize(compiled)))
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".", delete_on_close=False) as file:
                file.write(stored)
                file.close()
                os.replace(file.name, self._folder / key)
        except OSError as error:
            if self._warned.acquire(blocking=False):
                logger.warning(_UNKEPT, self._folder, error.strerror)


def _make_private(folder: Path, name: str) -> bool:
    """False if the disk has no room for it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise InvalidInputError(f"compile_cache_dir {name} cannot be made: {error.strerror}") from None
        logger.warning(_UNKEPT, folder, error.strerror)
        return False
    if status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:
        raise InvalidInputError(
            f"compile_cache_dir {name} holds code that is run, so it must belong to you, and no one else may "
            "write to it: use chmod go-w, or name a new folder"
        )
    return True


def _sealed(key: str, body: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + body).digest() + body


def _surroundings() -> list[Any]:
    """All that a program depends on, beside the model, JAX's settings and its own arguments."""
    device = jax.devices()[0]
    # These folders are named for a package and its version. Reading every package's metadata can take a second.
    packages = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    return [
        _SOURCE,
        sorted(package for package in packages if package.startswith(("jax", "flax", "nvidia"))),
        (jax.__version__, jaxlib.__version__, flax.__version__),  # however they were installed
        (platform.python_version(), device.client.platform_version, device.device_kind),
        getattr(device, "core_count", None) or platform.node(),  # a CPU's code is for that very CPU
        xla_flags.of_programs(),
    ]
