"""Turns options into a runner with its weights and cache. Programs compile from shapes while the weights load."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.engine import exhaustion
from jaxserve.engine.outline import Outline
from jaxserve.models.llama import Llama
from jaxserve.parallel import mesh as meshes
from jaxserve.runner import memory
from jaxserve.runner.page_memory import PageMemory
from jaxserve.runner.programs import Program
from jaxserve.runner.step import Runner
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")


def start(
    options: EngineOptions, tokenizer: Tokenizer | None, *, warm: bool = False, module: Llama | None = None
) -> tuple[Runner, EngineInfo]:
    """With `warm`, every program has been compiled and has run. Else only those that the cache's size rests on.

    A `module` takes the place of the checkpoint that the options name.
    """
    phases = _Phases()
    with phases.timed("device"):
        mesh = meshes.current() or meshes.choose(options)
    with meshes.using(mesh), exhaustion.refusing_the_start():
        return _start(options, tokenizer, warm, module, phases)


def _start(
    options: EngineOptions, tokenizer: Tokenizer | None, warm: bool, module: Llama | None, phases: "_Phases"
) -> tuple[Runner, EngineInfo]:
    built, lowering = Program.built, Program.lowering_seconds
    with phases.timed("shapes"):
        outline = Outline(options, tokenizer, module)
    runner, ahead = outline.runner, warm or memory.is_fitted(options)
    pool, stop = ThreadPoolExecutor(1), threading.Event()
    compiling = pool.submit(lambda: runner.compile(largest_only=not warm, stop=stop) if ahead else [])
    try:
        with phases.timed("weights"):
            for weights, unread in zip(runner.weights, outline.unread, strict=True):
                if module is not None and weights is runner.weights[0]:
                    runner.reloader.begin(module)
                else:
                    weights.fill(unread.load())
        with phases.timed("further compiling"):
            programs = compiling.result()
            # XLA may plan a step otherwise for the smaller cache, so that is checked in its turn.
            while memory.is_fitted(options) and outline.shrink_to_fit(memory.planned_bytes(programs)):
                programs = runner.compile(largest_only=not warm)
    finally:  # a checkpoint's fault, or Ctrl-C, is reported at once
        stop.set()
        pool.shutdown(wait=False)
    with phases.timed("cache"):
        runner.page_memory = PageMemory(runner.forward, runner.encoding)
        runner.page_memory.take()
    if ahead:
        with phases.timed("first runs"):
            runner.rehearse(largest_only=not warm)
        built, lowering = Program.built - built, Program.lowering_seconds - lowering
        logger.info(
            "Start: %s. %d of %d programs were built, with %.1f s of lowering", phases, built, len(programs), lowering
        )
    return runner, outline.info()


class _Phases:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[name] = time.monotonic() - began

    def __str__(self) -> str:
        return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self._seconds.items())
