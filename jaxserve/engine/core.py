"""The engine: the one owner of mutable state, which steps the scheduler and keeps the device a step ahead."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float32

from jaxserve import scheduler
from jaxserve.adapters import Base
from jaxserve.config import EngineOptions, EngineStats
from jaxserve.engine import announce, exhaustion
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.beams import BeamSearch
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.ledger import Ledger
from jaxserve.engine.moves import Mover
from jaxserve.engine.start import start
from jaxserve.errors import EngineStoppedError, InvalidInputError
from jaxserve.models import kinds
from jaxserve.models.families import FAMILIES
from jaxserve.models.llama import Llama
from jaxserve.parallel.mesh import show_only
from jaxserve.replay import folder
from jaxserve.request import Event, Media, Request
from jaxserve.runner.launched import Launched
from jaxserve.runner.programs import Program, compiles_so_far
from jaxserve.runner.step import Runner
from jaxserve.scheduler import groups, lookahead, retention
from jaxserve.scheduler.plan import Plan
from jaxserve.scheduler.state import limits_of
from jaxserve.scheduler.step import commit_scored, submit_any
from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxserve.split.role import Split

logger = logging.getLogger("jaxserve")


class Engine:
    """Takes requests that `intake` has checked. One thread may use it at a time."""

    def __init__(
        self, options: EngineOptions, tokenizer: Tokenizer | None, *, warm: bool = False, module: Llama | None = None
    ) -> None:
        announce.show_log()
        folder.prepare(options)
        show_only(options.gpu_device_ids)
        announce.warn_of_unused_gpu()
        self.adapters = Adapters(options, _base(options, module))  # before the weights, so a bad one fails at once
        runner, info = start(options, tokenizer, warm=warm, module=module)
        if runner.adapters is not None:
            runner.adapters.source = self.adapters.staged
            self.adapters.begin(runner.adapters.stage)
        self.info = replace(info, logits_processors=tuple(runner.processors), adapters=self.adapters.paths())
        self._runner: Runner | None = runner
        self._pending: Launched | None = None
        self._split: Split | None = None
        self.weight_version, self.asleep = 0, False  # see `Residency`
        self._compiles_at_ready = compiles_so_far()
        self._searches: dict[str, BeamSearch] = {}
        self._drafts = Counter[str]()
        self._grammars = Grammars(tokenizer, info)
        if warm and tokenizer:
            self._grammars.vocabulary().exception()  # waits; a fault is for guided requests to report
        paging = runner.paging
        limits = limits_of(
            info,
            enable_prefix_caching=options.enable_prefix_caching,
            batch_scheduler_policy=options.batch_scheduler_policy,
            num_host_blocks=paging.host_blocks if paging else 0,
            host_block_pages=paging.block_pages if paging else 1,
        )
        self.ledger = Ledger(scheduler.initial_state(limits), options)
        self.mover = Mover(paging, self.ledger) if paging else None
        announce.started(info, runner, self.state)

    def warm_up(self) -> None:
        """Compiles and runs every program, so that no request waits for one."""
        began, runner = time.monotonic(), self._live_runner()
        logger.info("Compiling every step size")
        count = len(runner.compile())
        runner.rehearse()
        self._compiles_at_ready = compiles_so_far()
        logger.info("%d programs were ready in %.0f s", count, time.monotonic() - began)

    def join(self, split: "Split") -> None:
        """From now on it sees each request before the queue does. It pins and awaits pages through `ledger`."""
        self._split, self._compiles_at_ready = split, compiles_so_far()

    def submit(self, requests: Iterable[Request]) -> None:
        self._live_runner()
        requests = list(requests)
        self._queue(self.ledger.held("adapter_load", requests, self.adapters.admit(requests)))
        for request in requests:
            if request.params.use_beam_search:
                self._searches[request.request_id] = BeamSearch(request, self.state.limits)

    def abort(self, request_ids: Iterable[str]) -> None:
        request_ids = list(request_ids)
        self.ledger.apply(scheduler.abort, request_ids)
        self.adapters.forget(request_ids)
        if self._split:
            self._split.forget(request_ids)
        for request_id in request_ids:
            self._searches.pop(request_id, None)
            self._grammars.held.pop(request_id, None)

    def abort_choice(self, request_id: str, index: int) -> None:
        """Not for a beam."""
        self.ledger.apply(groups.abort_choice, request_id, index)

    def encode(self, media: Sequence[Media]) -> Float32[np.ndarray, "tokens hidden"]:
        """What would stand in a prompt for them, end to end."""
        encoding = self._live_runner().encoding
        if encoding is None or self.info.encoder is None or self.info.encoder.cross:
            raise InvalidInputError(f"{self.info.model} has no encoder of images")
        return encoding.outputs(media)

    def step(self) -> list[Event]:
        """Launches the next step, then waits for the one before it. If it raises, the engine is closed."""
        runner, pending, mover, apply = self._live_runner(), self._pending, self.mover, self.ledger.apply
        try:
            refused = self._release() if self._grammars.held or self.adapters.held else []
            self._tell_time()
            if mover:
                mover.land(wait=pending is None)
            plan = apply(scheduler.schedule)
            if plan.num_tokens and (wanted := runner.speculator.wanted(plan)):
                plan = apply(lookahead.extend, plan, wanted)
            if mover:
                mover.begin()
            self._pending = runner.launch(plan) if plan.num_tokens else None
            if mover and plan.num_tokens:
                mover.store_ahead(plan.num_tokens)
            events = self._commit(runner, pending) if pending else []
        except BaseException as error:  # the cache may have been donated to a step that never ran
            self.close()
            if exhaustion.is_exhaustion(error):
                error.add_note(exhaustion.ADVICE)
            if isinstance(error, Exception):
                self.ledger.dump("crash")
            raise
        return events + refused

    @property
    def state(self) -> scheduler.State:
        return self.ledger.state

    @property
    def runner(self) -> Runner:
        return self._live_runner()

    @property
    def plan(self) -> Plan | None:
        """The one that the last step launched."""
        return self._pending.plan if self._pending else None

    @property
    def busy(self) -> bool:
        work = self._pending or self.num_waiting or self.state.num_running or (self.mover and self.mover.busy)
        return bool(work) and not self.asleep

    @property
    def compiling(self) -> bool:
        """Any thread may ask."""
        return bool(Program.under_way)

    @property
    def num_waiting(self) -> int:
        held = len(self._grammars.held) + len(self.adapters.held) + (self._split.num_waiting if self._split else 0)
        return self.state.num_waiting + held

    def stats(self) -> EngineStats:
        state, host = self.state, self.state.host
        return EngineStats(
            running_requests=state.num_running,
            waiting_requests=self.num_waiting,
            paused_requests=state.waiting.num_paused,
            free_pages=state.num_free_pages,
            total_pages=state.limits.num_pages,
            preemptions=state.num_preemptions,
            compiles_since_ready=compiles_so_far() - self._compiles_at_ready,
            draft_steps=self._drafts["draft_steps"],
            draft_tokens=self._drafts["draft_tokens"],
            accepted_tokens=self._drafts["accepted_tokens"],
            total_host_pages=len(host.pool.tags) if host else 0,
            cached_host_pages=host.num_cached if host else 0,
            stored_pages=host.num_stored if host else 0,
            loaded_pages=host.num_loaded if host else 0,
            **self.adapters.in_use(running=(job.request.request_id for job in state.jobs if job)),
        )

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._runner = self._pending = self.mover = None
        self.adapters.close()

    def _tell_time(self) -> None:
        if retention.is_in_use(self.state):
            self.ledger.apply(retention.advance, time.monotonic())

    def enter(self, requests: list[Request]) -> None:
        """For those that have their adapters, and wait for no peer."""
        if plain := self.ledger.held("grammar", requests, [request for request in requests if request.grammar is None]):
            self.ledger.apply(submit_any, plain)
        self._grammars.hold(request for request in requests if request.grammar is not None)

    def _queue(self, requests: list[Request]) -> None:
        self.enter(self.ledger.held("peer", requests, self._split.admit(requests)) if self._split else requests)

    def _release(self) -> list[Event]:
        """Lets requests in that waited for an adapter or a grammar, and ends those whose wait has failed."""
        idle = not (self.state.num_running or self.state.num_waiting)
        ready, refused = self.adapters.release(idle=idle) if self.adapters.held else ([], [])
        if ready:
            self._queue(ready)
        guided, unguided = self._grammars.release(idle=idle and not ready)
        if guided:
            self.ledger.apply(submit_any, guided)
        refused += unguided
        if refused:
            self.abort(event.request_id for event in refused)
        return refused

    def _commit(self, runner: Runner, launched: Launched) -> list[Event]:
        results = launched.wait()
        events = self.ledger.apply(commit_scored, launched.plan, *results)
        for event in events if self.weight_version else ():  # a plan from before an update gives none
            event.weight_version = self.weight_version
        if launched.forest and results.verified:
            runner.speculator.record(launched.plan, launched.forest, results.verified)
            for drafted, accepted in filter(None, (event.drafts for event in events)):
                self._drafts.update(draft_steps=1, draft_tokens=drafted, accepted_tokens=accepted)
        if launched.guided:
            for event in (event for event in events if event.error):
                event.error = runner.guides.failure(event.request_id) or event.error
        events = self._search(events) if self._searches else events
        if self._split:
            self._split.ended(events)
        self._tell_time()
        if self.adapters.users:
            self.adapters.forget([event.request_id for event in events if event.finish_reason and not event.more])
        return events

    def _search(self, events: list[Event]) -> list[Event]:
        """Keeps the beams' events back, and puts the results of the searches that end in their place."""
        passed, stepped = [], {}
        for event in events:
            if event.detail and event.detail.offers is not None:
                search = stepped[event.request_id] = self._searches[event.request_id]
                search.add(event)
            else:
                passed.append(event)
                if event.error:
                    self._searches.pop(event.request_id, None)
        for name, search in stepped.items():
            if not groups.all_beams_offered(self.state, name):
                continue
            if fork := search.advance():
                self.ledger.apply(groups.fork_beams, name, *fork)
                self._live_runner().guides.fork(self.state.groups[name], *fork)
            else:
                passed += search.results()
                self.abort([name])
        return passed

    def _live_runner(self) -> Runner:
        if self._runner is None:
            raise EngineStoppedError("the engine was closed, or a step failed or was interrupted")
        return self._runner


def _base(options: EngineOptions, module: Llama | None) -> Base | None:
    if not options.enable_lora:
        return None
    source = {"revision": options.revision, "download_dir": options.download_dir}
    config = module.config if module else kinds.load_config(options.model, **source)
    return Base.of(config, options.max_lora_rank) if config.model_type in FAMILIES else None  # `start` refuses others
