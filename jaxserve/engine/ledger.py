"""The scheduler's state, and the one way to change it, so that no transition escapes the recorder."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, overload

from jaxserve.config import EngineOptions
from jaxserve.replay.history import Held, hold
from jaxserve.replay.recorder import Recorder
from jaxserve.request import Request
from jaxserve.scheduler import State


class Ledger:
    """A new transition needs a record in `replay/schema.py`, a case in `export.py` and one in `player.py`."""

    def __init__(self, state: State, options: EngineOptions) -> None:
        self._state = state
        self.recorder = Recorder(state, options) if options.replay_dir and options.replay_steps else None

    @property
    def state(self) -> State:
        return self._state

    @overload
    def apply[*Ts](self, transition: Callable[[State, *Ts], State], *arguments: *Ts) -> None: ...

    @overload
    def apply[*Ts, A](self, transition: Callable[[State, *Ts], tuple[State, A]], *arguments: *Ts) -> A: ...

    @overload
    def apply[*Ts, A, B](
        self, transition: Callable[[State, *Ts], tuple[State, A, B]], *arguments: *Ts
    ) -> tuple[A, B]: ...

    def apply(self, transition: Callable[..., Any], *arguments: Any) -> Any:  # type: ignore[misc]
        """Gives what the transition gives beside the state. No argument may be an iterator."""
        if self.recorder is None:
            result = transition(self._state, *arguments)
        else:
            result = self.recorder.apply(self._state, transition, arguments)
        if not isinstance(result, tuple):
            self._state = result
            return None
        self._state = result[0]
        return result[1] if len(result) == 2 else result[1:]

    def held(self, reason: str, before: Iterable[Request], after: list[Request]) -> list[Request]:
        """Notes that those of `before` that are not among `after` wait outside the scheduler. Gives `after`."""
        if self.recorder is not None:
            passed = {request.request_id for request in after}
            if held := [Held(each.request_id, each.label, reason) for each in before if each.request_id not in passed]:
                self.apply(hold, held)
        return after

    def dump(self, cause: str) -> Path | None:
        """Writes the recent history, if it is kept. Any thread may, even while a step hangs. It never raises."""
        return self.recorder.dump(cause) if self.recorder else None
