"""Keeps an engine's recent history, and writes it when something goes wrong."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

from jaxserve.config import EngineOptions
from jaxserve.replay import container, export, folder
from jaxserve.replay.history import Capture, Entry, History, Transition, hold
from jaxserve.scheduler import Plan, State, schedule
from jaxserve.scheduler.reset import drop_cache

logger = logging.getLogger("jaxserve")

STALL_SECONDS = 30.0  # of steps that launch nothing, while the scheduler has requests
_STALL_STEPS = 64  # of those that a stall's file has. All of them would push out what led to it


class Recorder:
    """Only `dump` may be called from another thread than the one that steps."""

    def __init__(self, state: State, options: EngineOptions) -> None:
        assert options.replay_dir is not None
        self._folder, self._tokens = Path(options.replay_dir).absolute(), options.replay_tokens
        self.history = History(state, options.replay_steps)
        self._writing = threading.Lock()
        self._crashed = False
        self._idle_steps, self._idle_since = 0, 0.0
        self._onset: Capture | None = None  # of what may be a stall

    def apply(self, state: State, transition: Transition, arguments: tuple[Any, ...]) -> Any:
        entry = Entry(time.monotonic(), transition, arguments)
        try:
            result = transition(state, *arguments)
        except Exception as error:
            entry.error = type(error).__name__
            self.history.add(state, state, entry)
            raise
        after, outcome = result[:2] if isinstance(result, tuple) else (result, None)
        if after is not state or transition is hold:
            entry.plan = outcome if isinstance(outcome, Plan) else None
            self.history.add(state, after, entry)
        if transition is schedule and not outcome.num_tokens and _has_requests(after):
            self._note_idle_step()
        elif self._idle_steps and (transition in (schedule, drop_cache) or not _has_requests(after)):
            self._idle_steps, self._onset = 0, None  # it runs again, or may now rest or sleep for any time
        return result

    def dump(self, cause: str) -> Path | None:
        """Writes the history to a new file, and logs its path or why there is none. A crash's file is the last."""
        with self._writing:
            if self._crashed:
                return None
            self._crashed = cause == "crash"
        return self._write(self.history.capture(), cause)

    def _note_idle_step(self) -> None:
        self._idle_steps += 1
        if self._idle_steps == 1:
            self._idle_since = time.monotonic()
        elif self._idle_steps == _STALL_STEPS:
            self._onset = self.history.capture()
        elif self._onset is not None and time.monotonic() - self._idle_since > STALL_SECONDS:
            logger.warning("The scheduler has requests, but has run none of them for %g s", STALL_SECONDS)
            onset, self._onset = self._onset, None
            threading.Thread(target=self._write, args=(onset, "stall"), name="jaxserve-replay").start()

    def _write(self, capture: Capture, cause: str) -> Path | None:
        try:
            with self._writing:
                recording = export.recording(capture, cause, tokens=self._tokens)
                path = folder.save(self._folder, cause, container.pack(recording))
        except OSError as error:
            logger.error("The scheduler's history could not be written to %s: %s", self._folder, error.strerror)
        except Exception:  # it must not hide the fault that it was to explain
            logger.exception("The scheduler's history could not be written")
        else:
            logger.warning("The scheduler's history is in %s. Read it with `jaxserve replay`", path)
            return path
        return None


def _has_requests(state: State) -> bool:
    return bool(state.num_waiting or state.num_running)
