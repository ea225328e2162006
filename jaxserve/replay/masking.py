"""Gives out the stand-ins of one recording. All that comes from a request passes through here."""

from collections import defaultdict
from collections.abc import Iterable

from jaxserve.params import group_size, scores_prompt
from jaxserve.replay import schema
from jaxserve.replay.history import Held
from jaxserve.replay.schema import packed
from jaxserve.replay.standins import Numbers, PageNumbers
from jaxserve.request import Event, Media, Request
from jaxserve.scheduler import Limits, media, pages
from jaxserve.scheduler.pages import KEY_BYTES
from jaxserve.scheduler.state import TOKEN, Draft, Job
from jaxserve.scheduler.step import prompt_keys


class Mask:
    """With `tokens`, it also keeps each request's real ones, which no replay reads."""

    def __init__(self, limits: Limits, *, tokens: bool) -> None:
        self._limits, self._keeps_tokens = limits, tokens
        self._names, self._adapters, self.pages = Numbers[str](), Numbers[str](), PageNumbers()
        self.name = self._names.__getitem__
        self._labels: dict[str, str | None] = {}
        self._prompts: dict[str, bytes] = {}
        self._outputs = defaultdict[str, dict[int, bytearray]](dict)

    def all_names(self) -> tuple[schema.Name, ...]:
        return tuple(
            schema.Name(
                id=name,
                label=self._labels.get(name),
                prompt=self._prompts.get(name),
                outputs={choice: bytes(ids) for choice, ids in self._outputs.get(name, {}).items()} or None,
            )
            for name in self._names
        )

    def adapter(self, digest: str | None) -> int | None:
        return None if digest is None else self._adapters[digest]

    def held(self, requests: Iterable[Held]) -> tuple[tuple[int, str], ...]:
        self._labels.update((each.request_id, each.label) for each in requests)
        return tuple((self.name(each.request_id), each.reason) for each in requests)

    def request(self, request: Request) -> schema.Request:
        name, params, prompt = request.request_id, request.params, packed(request.prompt_token_ids)
        self._labels[name] = request.label
        if self._keeps_tokens:
            self._prompts[name] = prompt
        return schema.Request(
            name=self.name(name),
            length=len(request.prompt_token_ids),
            pages=self.pages.of(prompt_keys(request, prompt, self._limits)[KEY_BYTES:]),
            max_tokens=params.max_tokens,
            min_tokens=params.min_tokens,
            priority=request.priority,
            choices=group_size(params),
            beams=params.use_beam_search,
            scored=scores_prompt(params),
            adapter=self.adapter(request.adapter),
            media=tuple(map(medium, request.media)),
            retention=tuple((each.start, each.end, each.priority, each.seconds) for each in request.retention),
        )

    def job(self, job: Job, output: bytes) -> schema.Job:
        in_prompt = len(job.prompt) // TOKEN.itemsize // self._limits.block_size
        self._note(job, output)
        return schema.Job(
            name=self.name(job.request.request_id),
            arrival=job.rank[1],
            choice=job.choice,
            output_length=len(output) // TOKEN.itemsize,
            output_pages=self.pages.of(self._keys(job, output)[(in_prompt + 1) * KEY_BYTES :]),
            keyed=max(len(job.keys) // KEY_BYTES - 1, 0),
            first_cached=job.num_cached_tokens,
            borrows=job.borrows,
            guess=packed(pages.unpack(job.guess)),
            fetches=job.fetches,
        )

    def token(self, draft: Draft, row: int, more: bytes) -> int:
        """The stand-in for the last of these tokens, if they came next in a row."""
        job, length = draft.job(row), draft.columns.known.item(row) + len(more) // TOKEN.itemsize
        if length % self._limits.block_size or not job.keys:
            return 0
        return self.pages[self._keys(job, draft.output(row) + more)[-KEY_BYTES:]]

    def note_events(self, events: list[Event]) -> None:
        for event in events if self._keeps_tokens else ():
            if event.token_id is not None:
                self._outputs[event.request_id].setdefault(event.index, bytearray()).extend(packed([event.token_id]))

    def note_rows(self, draft: Draft, rows: Iterable[int]) -> None:
        for row in rows:
            self._note(draft.job(row), draft.output(row))

    def _note(self, job: Job, output: bytes) -> None:
        if self._keeps_tokens:
            self._outputs[job.request.request_id][job.choice] = bytearray(output)

    def _keys(self, job: Job, output: bytes) -> bytes:
        """The job's keys, and those that the scheduler has not yet worked out."""
        if not job.keys:
            return b""
        size, have = self._limits.block_size, len(job.keys) // KEY_BYTES - 1
        start = have * size * TOKEN.itemsize
        rest = job.prompt[start:] + output[max(start - len(job.prompt), 0) :]
        return job.keys + self._limits.chain(job.keys[-KEY_BYTES:], rest, media.marks(job.request.media, size, have))


def medium(real: Media) -> schema.Medium:
    return schema.Medium(start=real.start, length=real.length)
