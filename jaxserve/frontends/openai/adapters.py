"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`. They are off unless the operator names a folder."""

import asyncio
import os
from pathlib import Path

from aiohttp import web

from jaxserve import checks
from jaxserve.adapters import peft, tensorrt
from jaxserve.config import adapter_path
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.frontends.bodies import read_json
from jaxserve.frontends.errors import NotFoundError
from jaxserve.frontends.openai.bodies import LoadAdapter, UnloadAdapter, read
from jaxserve.frontends.openai.service import Service
from jaxserve.media.fetch import inside

_FLAG = "--allowed-lora-path"


async def load(service: Service, request: web.Request) -> web.StreamResponse:
    folder = _folder(service)
    asked = read(await read_json(request, dict), LoadAdapter)
    name = service.check_adapter_name("lora_name", asked.lora_name)
    path = await asyncio.to_thread(_confined, folder, adapter_path("lora_path", asked.lora_path))
    try:
        await service.serving.client.load_adapter(name, path, replace=asked.load_inplace)
    except CheckpointError as error:
        raise InvalidInputError(str(error)) from None
    return web.Response(text=f"Success: the adapter {name!r} is loaded.")


async def unload(service: Service, request: web.Request) -> web.StreamResponse:
    _folder(service)
    asked = read(await read_json(request, dict), UnloadAdapter)
    await service.serving.client.unload_adapter(name := service.check_adapter_name("lora_name", asked.lora_name))
    return web.Response(text=f"Success: the adapter {name!r} is unloaded.")


def _folder(service: Service) -> str:
    if service.options.allowed_lora_path is None:
        raise NotFoundError(f"adapters are loaded and unloaded only by a server that has {_FLAG}")
    return service.options.allowed_lora_path


def _confined(folder: str, given: str) -> Path:
    """The engine reads what it is told to, and would follow a file that is a link."""
    path = inside(folder, given, "lora_path", _FLAG)
    if not os.path.isdir(path):
        checks.refuse("lora_path", f"a folder inside the server's {_FLAG}", given)
    for name in (peft.CONFIG, peft.WEIGHTS, tensorrt.CONFIG, tensorrt.WEIGHTS):
        inside(folder, str(path / name), f"lora_path's {name}", _FLAG)
    return path
