"""`LLM`: the engine for scripts, stepped in the caller's thread."""

import contextlib
import itertools
import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from jaxserve import checks
from jaxserve.config import adapter_name, adapter_path
from jaxserve.engine import intake, transcription
from jaxserve.engine.intake import Prompt
from jaxserve.engine.opening import Model, open_engine
from jaxserve.engine.residency import Residency
from jaxserve.engine.transcript import Transcript
from jaxserve.engine.turns import FairLock
from jaxserve.errors import InvalidInputError
from jaxserve.media import seq2seq
from jaxserve.request import Request, RequestOutput, SamplingParams

logger = logging.getLogger("jaxserve")

type Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Generates for a batch of prompts. `docs/library.md` lists the options. Steps compile on first use."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._engine, _, self._tokenizer = open_engine(model, options)
        self._residency = Residency(self._engine)
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()  # held for a whole call
        self._step_lock = FairLock()  # and this for each of its steps, between which the weights may change

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in their order. If any prompt is bad it raises before it runs one.

        A request that fails as it runs has the finish reason "error", and the others go on.
        """
        listed = _listed(prompts)
        params = _each("sampling_params", SamplingParams() if sampling_params is None else sampling_params, len(listed))
        priorities = _each("priority", 0 if priority is None else priority, len(listed))
        adapters, info = _each("adapter", adapter, len(listed)), self._engine.info
        requests = []
        for index, prompt in enumerate(listed):
            with _naming(index, len(listed)):
                name = next(self._request_ids)
                requests.append(
                    intake.make_request(
                        info,
                        self._tokenizer,
                        prompt,
                        params[index],
                        request_id=name,
                        priority=priorities[index],
                        adapter=adapters[index],
                    )
                )
        texts = {request.request_id: intake.prompt_text(one) for request, one in zip(requests, listed, strict=True)}
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[tokens]} tokens")
        console = Console(stderr=True)
        shown = use_tqdm and (console.is_terminal or console.is_jupyter)
        with self._lock, Progress(*columns, console=console, transient=True, disable=not shown) as progress:
            for index, request in enumerate(requests):
                with _naming(index, len(requests)):
                    self._engine.adapters.check(request.adapter)
            results = self._run(self._with_languages(requests, progress), texts, progress)
        return [results[request.request_id] for request in requests]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for the assistant's next turn in one conversation, or in each of a list of them."""
        tokenizer = intake.require(self._tokenizer, "messages")
        several = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        prompts, params = [], _each("sampling_params", sampling_params, len(conversations))
        for index, conversation in enumerate(conversations):
            with _naming(index, len(conversations)):
                prompts.append(intake.chat_prompt(self._engine.info, tokenizer, conversation, params[index]))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, priority=priority, adapter=adapter)

    def transcribe(
        self,
        audio: Any,
        sampling_params: SamplingParams | None = None,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool = False,
    ) -> transcription.Transcription:
        """The text of a recording of any length: a file's bytes, or (samples, rate). It is greedy by default."""
        options: dict[str, Any] = {"language": language, "task": task, "prompt": prompt, "timestamps": timestamps}
        job = transcription.Job(self._engine.info, self._tokenizer, audio, sampling_params, **options)
        return job.run(partial(self.generate, use_tqdm=False))

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Gives `name` to the adapter in a folder or on the hub, in place of any that had it."""
        name = adapter_name("name", name)
        prepared = self._engine.adapters.prepare(adapter_path("path", path))
        with self._lock:
            self._engine.adapters.install(name, prepared)

    def unload_adapter(self, name: str) -> None:
        with self._lock:
            self._engine.adapters.unload(checks.text("name", name, intake.MAX_NAME_LENGTH))

    def update_weights(self, weights: Any) -> int:
        """Copies in the device arrays of a module or of its `nnx.state`, and gives their version.

        If they do not fit, the old ones go on serving. Another thread's `generate` continues with the new ones.
        """
        checked = self._residency.check_weights(weights)
        with self._between_steps(), _interrupts_between_steps():
            return self._residency.update_weights(checked)

    def sleep(self, level: int = 1) -> None:
        """Frees the cache's device memory until `wake_up`. Level 2 also frees the weights, until `update_weights`."""
        with self._lock, self._between_steps(), _interrupts_between_steps():
            self._residency.sleep(level)

    def wake_up(self) -> None:
        """Takes the cache's memory again. If the device lacks it, this raises and may be called again."""
        with self._between_steps():
            self._residency.wake_up()

    def is_sleeping(self) -> bool:
        """Whether `generate` needs a `wake_up` or an `update_weights` first."""
        return self._engine.asleep

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._lock, self._step_lock:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        from jaxserve.parallel.mesh import apart  # imports JAX

        with self._step_lock, apart():
            yield

    def _with_languages(self, requests: list[Request], progress: Progress) -> list[Request]:
        """Speech that was given no language has it found by a request of one token."""
        probes = [probe for request in requests if (probe := seq2seq.language_probe(request, self._engine.info))]
        found = self._run(probes, {}, progress) if probes else {}
        return [
            seq2seq.with_language(one, found[one.request_id]) if one.request_id in found else one for one in requests
        ]

    def _run(
        self, requests: list[Request], texts: dict[str, str | None], progress: Progress
    ) -> dict[str, RequestOutput]:
        engine, task, tokens = self._engine, progress.add_task("Generating", total=len(requests), tokens=0), 0
        queue = deque(sorted(requests, key=lambda request: request.priority))
        live: dict[str, Transcript] = {}
        results: dict[str, RequestOutput] = {}
        with _interrupts_between_steps() as interrupts:
            try:
                while (queue or live) and not interrupts:
                    with self._between_steps():
                        self._residency.check_awake()
                        # Only a window of a large job has its transcripts and page keys in memory.
                        if queue and engine.num_waiting < (rows := engine.info.max_num_seqs):
                            window = [queue.popleft() for _ in range(min(rows, len(queue)))]
                            for one in window:
                                live[one.request_id] = Transcript(one, self._tokenizer, texts.get(one.request_id))
                            engine.submit(window)
                        tokens += self._step(live, results)
                    progress.update(task, completed=len(results), tokens=tokens)
            finally:
                with self._step_lock:
                    engine.abort(live)
        return results

    def _step(self, live: dict[str, Transcript], results: dict[str, RequestOutput]) -> int:
        """Moves the requests that end from `live` to `results`, and counts the new tokens."""
        engine, tokens = self._engine, 0
        for event in engine.step():
            if (transcript := live.get(event.request_id)) is None:  # it ended earlier in this step
                continue
            if transcript.add(event) and not transcript.finished:  # a stop string in one of its choices
                engine.abort_choice(event.request_id, event.index)
            tokens += event.token_id is not None
            if event.error:
                logger.error("Request %s failed: %s", event.request_id, event.error)
            if transcript.finished:
                results[event.request_id] = live.pop(event.request_id).take()
                if event.more or not event.finish_reason:  # a stop string, of which the engine knows nothing
                    engine.abort([event.request_id])
        return tokens


def _listed(prompts: Any) -> list[Any]:
    """A list of token ids is one prompt; any other list holds several."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = checks.items("prompts", prompts, checks.INT32_MAX)
    return [listed] if listed and hasattr(listed[0], "__index__") and not getattr(listed[0], "ndim", 0) else listed


def _each(field: str, value: Any, count: int) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidInputError(f"{field} must be one value or one for each of the {count} prompts, got {len(value)}")
    return list(value)


@contextlib.contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        if count == 1:
            raise
        raise type(error)(f"at index {index}: {error}") from None


@contextlib.contextmanager
def _interrupts_between_steps() -> Iterator[list[int]]:
    """Holds back a first Ctrl-C until the block ends: in the middle of a step it would cost the engine its cache."""
    interrupts: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is not signal.default_int_handler:
        yield interrupts
        return

    def note(number: int, frame: object) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupts:
        raise KeyboardInterrupt
