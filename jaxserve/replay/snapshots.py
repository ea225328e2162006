"""The scheduler's state as a recording's snapshot, and back. When the state's layout changes, so must this file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from jaxserve.params import SamplingParams
from jaxserve.replay import masking, outcomes, schema, standins
from jaxserve.replay.history import Held
from jaxserve.replay.masking import Mask
from jaxserve.replay.schema import packed, unpacked
from jaxserve.request import Media, Request, Retention
from jaxserve.scheduler import Limits, Plan, State, host, initial_state, media, pages
from jaxserve.scheduler.pages import KEY_BYTES, Listed, PagePool, frozen
from jaxserve.scheduler.plan import Encode, Lookahead
from jaxserve.scheduler.queue import Queue
from jaxserve.scheduler.state import TOKEN, Draft, Fork, Inbound, Job
from jaxserve.scheduler.step import make_job

_COLUMNS = [name for name in schema.Row.__struct_fields__ if name not in ("row", "job", "table")]


def limits_record(limits: Limits) -> schema.Limits:
    return schema.Limits(**{name: getattr(limits, name) for name in schema.Limits.__struct_fields__})


def record(state: State, in_flight: Iterable[Plan], held: Sequence[Held], mask: Mask) -> schema.Snapshot:
    draft, pool, name = Draft(state), state.pool, mask.name
    running = [(row, job) for row, job in enumerate(state.jobs) if job]
    requests = {job.request.request_id: job.request for job in (*(job for _, job in running), *state.waiting)}
    return schema.Snapshot(
        requests=tuple(map(mask.request, requests.values())),
        waiting=tuple(tuple(mask.job(one, one.output) for one in (job, *job.followers)) for job in state.waiting),
        rows=tuple(
            schema.Row(
                row=row,
                job=mask.job(job, draft.output(row)),
                table=packed(pages.unpack(state.tables[row])),
                **{column: getattr(draft.columns, column).item(row) for column in _COLUMNS},
            )
            for row, job in running
        ),
        pool=schema.Pool(
            refs=packed(pool.refs),
            free=packed(pool.free),
            cached=_cached(pool, mask),
            followers=packed(pool.followers),
            marks=_marks_record(pool.marks),
        ),
        num_arrivals=state.num_arrivals,
        num_plans=state.num_plans,
        last_committed=state.last_committed,
        num_preemptions=state.num_preemptions,
        in_flight=tuple(_in_flight_record(plan, state, mask) for plan in in_flight),
        held=mask.held(held),
        groups=tuple((name(each), rows) for each, rows in state.groups.items()),
        forks=tuple(schema.Fork(row=f.row, places=f.places, copy=f.copy, parent=f.parent) for f in state.forks),
        slots=tuple((slot, mask.adapter(adapter)) for slot, adapter in state.slots),
        encoder_free=packed(state.media.free),
        encodings=tuple(
            schema.Encoding(
                name=name(each),
                row=its.row,
                media=tuple((masking.medium(one.medium), packed(one.pages)) for one in its.media),
                encoded=its.encoded,
            )
            for each, its in state.media.held.items()
        ),
        host=state.host and _host_record(state.host, Listed.join(pool.evicted or ()), mask),
        inbound=tuple(
            schema.Inbound(
                name=name(each),
                pages=packed(its.pages),
                awaited=packed(mask.pages.each(its.awaited)),
                places=packed(list(its.awaited.values())),
                blocks=its.blocks,
            )
            for each, its in state.inbound.items()
        ),
        pins=tuple((name(each), packed(its)) for each, its in state.pins.items()),
    )


def _cached(pool: PagePool, mask: Mask) -> schema.Ints:
    numbers, cached = np.zeros(len(pool.tags), np.int64), pool.tags != 0
    numbers[cached] = mask.pages.each(pool.keys[cached].tolist())
    return packed(numbers)


def _marks_record(marks: pages.Marks | None) -> schema.Marks | None:
    return None if marks is None else packed(marks, "<f8")


def _host_record(tier: host.HostPool, evicted: Listed, mask: Mask) -> schema.Host:
    return schema.Host(
        cached=_cached(tier.pool, mask),
        used=packed(tier.used, "<i8"),
        offered=packed(tier.offered, "?"),
        marks=_marks_record(tier.marks),
        loads=tuple((load.block, mask.pages.of(load.keys)) for load in tier.loads),
        evicted=(packed(evicted.pages), mask.pages.of(evicted.keys.tobytes()), packed(evicted.marks, "<f8")),
        num_stored=tier.num_stored,
        num_loaded=tier.num_loaded,
    )


def _in_flight_record(plan: Plan, state: State, mask: Mask) -> schema.Plan:
    return outcomes.plan(replace(plan, admitted=()), state, mask.name)


def restore(limits_record: schema.Limits, snapshot: schema.Snapshot) -> State:
    """In it, a request's id is its number as text."""
    limits = standins.Limits(**msgspec.structs.asdict(limits_record))
    asked = {each.name: (each, make_job(request(each, limits), 0, limits)) for each in snapshot.requests}
    draft = Draft(initial_state(limits))
    groups = [[_job(one, asked, limits) for one in group] for group in snapshot.waiting]
    draft.waiting = Queue.of(first._replace(followers=tuple(others)) for first, *others in groups)
    for row in snapshot.rows:
        _seat(draft, row, _job(row.job, asked, limits))
    draft.pool = _cache(draft.pool, snapshot.pool.cached)._replace(
        refs=frozen(unpacked(snapshot.pool.refs).astype(np.uint16)),
        free=np.frombuffer(snapshot.pool.free, "<i4"),
        followers=np.frombuffer(snapshot.pool.followers, "<i4"),
        marks=_marks(snapshot.pool.marks),
    )
    if tier := snapshot.host:
        assert draft.host is not None, "it has a host's tier of no blocks"
        draft.host = _host(draft.host.pool, tier)
        lost, numbers, marks = tier.evicted
        evicted = Listed(_pages(lost), pages.split_keys(standins.keys(numbers)), unpacked(marks, "<f8").reshape(-1, 2))
        draft.pool = draft.pool._replace(evicted=(evicted,) if lost else ())
    draft.num_arrivals, draft.num_plans = snapshot.num_arrivals, snapshot.num_plans
    draft.last_committed, draft.num_preemptions = snapshot.last_committed, snapshot.num_preemptions
    draft.groups = {str(name): rows for name, rows in snapshot.groups}
    draft.forks = tuple(Fork(each.row, each.places, each.copy, each.parent) for each in snapshot.forks)
    draft.slots = tuple((slot, _adapter(adapter)) for slot, adapter in snapshot.slots)
    held = {
        str(each.name): media.Held(each.row, tuple(Encode(_medium(m), _pages(p)) for m, p in each.media), each.encoded)
        for each in snapshot.encodings
    }
    draft.media = media.MediaPool(_pages(snapshot.encoder_free), held)
    draft.inbound = {str(each.name): _inbound(each) for each in snapshot.inbound}
    draft.pins = {str(name): _pages(held) for name, held in snapshot.pins}
    return draft.freeze()


def request(record: schema.Request, limits: Limits) -> Request:
    params = SamplingParams(
        max_tokens=record.max_tokens,
        min_tokens=record.min_tokens,
        n=record.choices,
        use_beam_search=record.beams,
        prompt_logprobs=0 if record.scored else None,
        stop_token_ids=[standins.END],
    )
    return Request(
        request_id=str(record.name),
        prompt_token_ids=standins.text(record.length, record.pages, limits.block_size),  # type: ignore[arg-type]
        params=params,
        priority=record.priority,
        adapter=_adapter(record.adapter),
        media=tuple(map(_medium, record.media)),
        retention=tuple(Retention(start=a, end=b, priority=p, seconds=s) for a, b, p, s in record.retention),
    )


def plan(record: schema.Plan) -> Plan:
    """As much as its commit reads."""
    rows, starts, counts = map(unpacked, (record.rows, record.starts, record.counts))
    drafts = record.lookahead and Lookahead(*(unpacked(column, "<i8") for column in record.lookahead))
    samples, none = unpacked(record.samples, "u1") != 0, np.zeros(0, np.int64)
    return Plan(record.number, rows, starts, counts, samples, none, (), none, lookahead=drafts)


def _job(record: schema.Job, asked: Mapping[int, tuple[schema.Request, Job]], limits: Limits) -> Job:
    request, job = asked[record.name]
    keys, output = job.keys, b""
    if record.output_length:
        numbers = request.pages + record.output_pages
        text = standins.text(request.length + record.output_length, numbers, limits.block_size)
        keys, output = keys[:KEY_BYTES] + standins.keys(numbers[: 4 * record.keyed]), text[request.length :].tobytes()
    return job._replace(
        rank=(request.priority, record.arrival),
        keys=keys,
        output=output,
        num_cached_tokens=record.first_cached,
        borrows=record.borrows,
        guess=_pages(record.guess).tobytes(),
        choice=record.choice,
        followers=(),
        fetches=record.fetches,
    )


def _seat(draft: Draft, record: schema.Row, job: Job) -> None:
    row, columns = record.row, draft.columns
    draft.occupy(row, job, _pages(record.table).tobytes())
    for name in _COLUMNS:
        getattr(columns, name)[row] = getattr(record, name)
    columns.known[row], columns.limit[row], columns.held[row] = job.known, job.limit, len(record.table) // 4
    columns.last[row], columns.own_ends[row] = np.frombuffer(job.output or job.prompt, TOKEN)[-1], True


def _cache(empty: PagePool, numbers: schema.Ints) -> PagePool:
    keys = standins.keys(numbers)
    tags = frozen(pages.tags_of(keys) * (unpacked(numbers) != 0))
    return empty._replace(keys=pages.split_keys(keys), tags=tags)


def _host(empty: PagePool, record: schema.Host) -> host.HostPool:
    return host.HostPool(
        pool=_cache(empty, record.cached),
        used=frozen(unpacked(record.used, "<i8")),
        offered=frozen(unpacked(record.offered, "u1") != 0),
        marks=_marks(record.marks),
        loads=tuple(host.Load(block, standins.keys(numbers)) for block, numbers in record.loads),
        num_stored=record.num_stored,
        num_loaded=record.num_loaded,
    )


def _inbound(record: schema.Inbound) -> Inbound:
    keys = pages.split_keys(standins.keys(record.awaited)).tolist()
    return Inbound(_pages(record.pages), dict(zip(keys, unpacked(record.places).tolist(), strict=True)), record.blocks)


def _marks(record: schema.Marks | None) -> pages.Marks | None:
    return None if record is None else unpacked(record, "<f8").reshape(-1, 2)


def _medium(record: schema.Medium) -> Media:
    return Media(bytes(KEY_BYTES), b"", "", (), record.length, record.start)


def _adapter(number: int | None) -> str | None:
    return None if number is None else str(number)


def _pages(column: schema.Ints) -> pages.Pages:
    return frozen(unpacked(column))
