"""Changes an engine's weights, and lends its device memory out, for a training loop in the same process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxserve import checks
from jaxserve.engine import exhaustion
from jaxserve.errors import EngineAsleepError
from jaxserve.scheduler.reset import drop_cache

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine
    from jaxserve.runner.reloading import Checked


class Residency:
    """Any thread may call the `check` methods while the engine steps. The others are for between two steps."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @property
    def asleep(self) -> bool:
        return self._engine.asleep

    def check_awake(self) -> None:
        if self.asleep and (calls := self._missing()):
            raise EngineAsleepError(f"the engine is asleep: call {' and '.join(calls)} first")

    def check_weights(self, weights: object) -> "list[Checked]":
        return self._engine.runner.reloader.check(weights)

    def update_weights(self, checked: "Sequence[Checked]") -> int:
        engine, reloader = self._engine, self._engine.runner.reloader
        reloader.check_again(checked)
        self._drop_cache()
        try:
            reloader.write(checked)
        except Exception as error:
            error.add_note("The engine has no weights now, and sleeps until an update_weights succeeds.")
            raise
        finally:
            engine.asleep = bool(self._missing())
        engine.weight_version += 1
        return engine.weight_version

    def sleep(self, level: int) -> None:
        runner = self._engine.runner
        if checks.integer("level", level, 1, 2) == 2:
            runner.reloader.check_supported("sleep at level 2")
        self._drop_cache()
        self._engine.asleep = True
        if runner.page_memory.taken:
            runner.page_memory.free()
        if level == 2:
            runner.reloader.discard()

    def wake_up(self) -> None:
        memory = self._engine.runner.page_memory
        try:
            if not memory.taken:
                memory.take()
        except Exception as error:
            if not exhaustion.is_exhaustion(error):
                raise
            raise EngineAsleepError(
                f"the device lacks the cache's {memory.nbytes / 2**30:.2f} GiB, so the engine is still asleep: free "
                "other arrays and call wake_up again, or start with a lower kv_cache_tokens"
            ) from error
        self._engine.asleep = bool(self._missing())

    def _missing(self) -> list[str]:
        runner = self._engine.runner
        return ["wake_up"] * (not runner.page_memory.taken) + ["update_weights"] * (not runner.reloader.loaded)

    def _drop_cache(self) -> None:
        engine = self._engine
        engine.ledger.apply(drop_cache)
        if engine.mover:  # nothing awaits the blocks that are under way, so this discards them
            engine.mover.land(wait=True)
