"""Says in words what became of a request, and why. Ids are users' text, so each is shown as a quoted literal."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxserve.replay import schema
from jaxserve.replay.lives import Life, Lives, Phase, reason_for
from jaxserve.replay.schema import unpacked

REASONS = {
    "rows": "too few of the max_num_seqs rows were free",
    "pages": "too few pages were free",
    "reserved_pages": "guaranteed_no_evict could not promise it pages to its end",
    "pages_short": "running requests were short of pages, so none was admitted",
    "token_budget": "max_num_batched_tokens was spent on requests before it",
    "adapter_slot": "all max_loras adapter slots were in use",
    "encoder_budget": "the step's budget for the encoder was spent",
    "encoder_pages": "too few of the encoder's pages were free",
    "shared_prefix": "its prefix was being computed by",
    "transfer": "pages of its prefix were on their way to the device",
    "behind": "it could not overtake",
    "lookahead": "the step had passed over as many waiting requests as it may",
    "adapter_load": "its adapter was being read into host memory",
    "grammar": "its grammar was being compiled",
    "peer": "a context server was to compute its prompt and send the pages",
}
_HOLDERS = {
    **dict.fromkeys(("pages", "reserved_pages", "pages_short"), ("pages", "pages")),
    "rows": ("rows", "rows"),
    "adapter_slot": ("adapter_slot", "slots"),
    "encoder_pages": ("encoder_pages", "pages"),
}
_INDENT = " " * 14


@dataclass(slots=True)
class _Spell:
    """All the steps of a phase in which a request waited for one reason."""

    first: int
    others: dict[int | None, None] = field(default_factory=dict)  # whom it waited for, in that order
    steps: int = 0
    seconds: float = 0.0


def tell(lives: Lives, name: int) -> Iterator[str]:
    life = lives.by_name[name]
    yield f"Request {lives.client_id(name)!r}{_described(life.request)}"
    for phase in life.phases:
        when = f"{'earlier':>12}" if phase.first < 0 else f"{lives.time(phase.first):10.3f} s"
        lasted = f"{lives.seconds(phase):.3f} s" + (" or more" if phase.first < 0 or phase.last is None else "")
        yield f"{when}  {phase.kind} for {lasted}{_cause(lives, name, phase)}"
        if phase.kind == "preempted" and phase.first >= 0:
            yield from _holders(lives, phase.first, "pages")
        if phase.kind != "held":
            yield from _waits(lives, name, phase)
        if phase.kind in ("queued", "preempted"):
            yield from _overtakers(lives, life, phase)
    yield from _ending(lives, life)
    if 0 <= name < len(lives.recording.names):
        record = lives.recording.names[name]
        if record.prompt is not None:
            yield f"  prompt: {unpacked(record.prompt).tolist()}"
        for choice, tokens in sorted((record.outputs or {}).items()):
            yield f"  output {choice}: {unpacked(tokens).tolist()}"


def _described(request: schema.Request | None) -> str:
    if request is None:
        return ""
    parts = [f"a prompt of {request.length} tokens", f"priority {request.priority}"]
    parts += [f"{request.choices} {'beams' if request.beams else 'choices'}"] * (request.choices > 1)
    parts += [f"adapter {request.adapter}"] * (request.adapter is not None)
    parts += [f"{len(request.media)} media"] * bool(request.media)
    return ": " + ", ".join(parts)


def _cause(lives: Lives, name: int, phase: Phase) -> str:
    if phase.kind == "held":
        return f": {REASONS.get(str(phase.detail), phase.detail)}"
    if phase.kind == "running":
        return f", with {phase.detail} tokens from the prefix cache" if phase.detail else ""
    if phase.kind == "queued" or phase.first < 0:
        return ""
    match lives.recording.steps[phase.first].input:
        case schema.Commit():
            return ": its logits were NaN, so it runs again without the prefix cache"
        case schema.DropCache():
            return ": the cache was dropped, for new weights or for sleep"
        case schema.AbortChoice():
            return ": one of its choices ended before its prompt had been computed"
    running = [life for other, life in lives.by_name.items() if other != name and _runs(life, phase.first)]
    by_priority = all(_priority(other) < _priority(lives.by_name[name]) for other in running)
    rank = "its priority was the lowest" if running and by_priority else "it ranked last by priority, then arrival"
    return f": running requests needed more pages than were free, and {rank}"


def _waits(lives: Lives, name: int, phase: Phase) -> Iterator[str]:
    steps, spells = lives.recording.steps, dict[str, _Spell]()
    for place, seconds in lives.plans(phase.first, phase.last):
        if found := reason_for(name, steps[place].why, queued=phase.kind != "running"):
            spell = spells.setdefault(found[0], _Spell(place))
            spell.others[found[1]] = None
            spell.steps, spell.seconds = spell.steps + 1, spell.seconds + seconds
    for reason, spell in spells.items():
        other, *later = spell.others
        text = REASONS.get(reason, reason) + ("" if other is None else f" {lives.client_id(other)!r}")
        if reason == "behind" and other is not None:
            reason, _ = reason_for(other, steps[spell.first].why, queued=False) or (reason, None)
            text += f", for which {REASONS.get(reason, reason)}" if reason != "behind" else ""
        text += f", and then {len(later)} more" * bool(later)
        verb = "got no token" if phase.kind == "running" else "waited"
        yield f"{_INDENT}  {verb} in {spell.steps} step{'s' * (spell.steps > 1)} ({spell.seconds:.3f} s): {text}"
        yield from _holders(lives, spell.first, reason)


def _holders(lives: Lives, place: int, reason: str) -> Iterator[str]:
    step, (resource, unit) = lives.recording.steps[place], _HOLDERS.get(reason, ("", ""))
    if step.why and (holders := step.why.holders.get(resource)):
        listed = ", ".join(f"{lives.client_id(name)!r} {count}" for name, count in holders)
        free = f"{step.why.free_pages} of {lives.recording.limits.num_pages} were free; " * (resource == "pages")
        yield f"{_INDENT}    at {lives.time(place):.3f} s: {free}most {unit} were held by {listed}"


def _overtakers(lives: Lives, life: Life, phase: Phase) -> Iterator[str]:
    last = len(lives.recording.steps) if phase.last is None else phase.last
    names = [
        name
        for name, other in lives.by_name.items()
        if _priority(other) < _priority(life)
        and any(each.kind == "running" and phase.first < each.first < last for each in other.phases)
    ]
    if names:
        first = lives.client_id(names[0])
        yield f"{_INDENT}  {len(names)} with a higher priority were admitted meanwhile, such as {first!r}"


def _ending(lives: Lives, life: Life) -> Iterator[str]:
    several = life.request is not None and life.request.choices > 1
    for place, choice, reason in life.finishes:
        yield f"{lives.time(place):10.3f} s  {f'choice {choice} ' * several}finished: {reason}"
    if not life.phases or (last := life.phases[-1].last) is None:
        yield f"{lives.time(None):10.3f} s  the recording ends"
    elif not isinstance(lives.recording.steps[last].input, schema.Commit):
        beams = life.request is not None and life.request.beams
        by = "its search or its client" if beams else "its client, a stop string or an error in its set-up"
        yield f"{lives.time(last):10.3f} s  ended by {by}"


def _runs(life: Life, place: int) -> bool:
    return any(each.kind == "running" and each.first < place < (each.last or place + 1) for each in life.phases)


def _priority(life: Life) -> int:
    return life.request.priority if life.request else 0
