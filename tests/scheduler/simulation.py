"""Drives the scheduler against a stand-in for the GPU that has real pages, so a wrong page gives a wrong token."""

import collections
import itertools
import zlib

import numpy as np

from jaxserve import scheduler
from jaxserve.request import Media, Request, SamplingParams

VOCAB = 6
EOS = 5


def next_token(context, choice=0):
    return (zlib.crc32(bytes(context)) + choice) % VOCAB


def medium(content, length, start=None):
    """The model sees `content`, a byte, in place of each of its tokens; with no `start`, before the whole prompt."""
    return Media.of(np.full(1, content, np.uint8), length=length, start=start)


def seen_prompt(request):
    context = list(request.prompt_token_ids)
    for each in request.media:
        if each.start is not None:
            context[each.start : each.start + each.length] = each.data * each.length
    return context


def preamble(request):
    """All that decides a request's tokens beside its prompt."""
    return [*(request.adapter or "").encode(), *(each.data[0] for each in request.media if each.start is None)]


def expected_output(request, limits, choice=0):
    """What a choice gives when it runs alone, with no cache."""
    context, output, params = seen_prompt(request), [], request.params
    while len(context) + len(output) < limits.max_model_len and len(output) != params.max_tokens:
        output.append(next_token(preamble(request) + context + output, choice))
        if output[-1] in limits.eos_token_ids and not params.ignore_eos:
            return output, "stop"
    return output, "length"


def request(request_id, prompt, max_tokens=4, **fields):
    settings = {name: fields.pop(name) for name in ("ignore_eos", "n", "use_beam_search") if name in fields}
    params = SamplingParams(max_tokens=max_tokens, **{"ignore_eos": True} | settings)
    return Request(request_id=request_id, prompt_token_ids=list(prompt), params=params, **fields)


class Device:
    """Each slot holds the salt and the whole context that it was computed from. A step reads those in its window.

    It knows adapters and media only by what the plans have put into their slots and pages.
    """

    def __init__(self, limits):
        self.size, self.window = limits.block_size, limits.window or limits.max_model_len
        self.slots, self.table, self.last, self.requests = {}, {}, {}, {}
        self.choices, self.contexts = {}, {}
        self.limits, self.admissions, self.adapters, self.encoded = limits, {}, {}, {}

    def prepare(self, plan):
        for admission in plan.admitted:
            self.admissions[admission.row] = admission
            if admission.request.adapter is not None:
                assert 0 <= admission.slot < self.limits.max_loras
                self.adapters[admission.slot] = admission.request.adapter
        for each, pages in plan.encodes:
            assert len(pages) == self.limits.pages_for(each.length) and max(pages) < self.limits.num_encoder_pages
            self.encoded.update({page: (each.data[0], place) for place, page in enumerate(pages.tolist())})

    def content(self, pages, offset):
        content, place = self.encoded[pages[offset // self.size]]
        assert place == offset // self.size
        return content

    def embed(self, row, position, token):
        for each, pages in self.admissions[row].media:
            if each.start is not None and 0 <= position - each.start < each.length:
                return self.content(pages, position - each.start)
        return token

    def preamble(self, row):
        *_, slot, media = self.admissions[row]
        across = {self.content(pages, at) for each, pages in media if each.start is None for at in range(each.length)}
        return (*(self.adapters[slot].encode() if slot >= 0 else ()), *across)

    def run(self, plan):
        self.prepare(plan)
        self.choices.update({admission.row: admission.choice for admission in plan.admitted})
        for (source, target), offset in itertools.product(plan.copies, range(self.size)):
            self.slots[target, offset] = self.slots.get((source, offset))
        self.requests.update({admission.row: admission.request for admission in plan.admitted})
        self.table.update({(row, place): page for row, place, page in plan.new_pages.tolist()})
        tokens, sampled = iter(plan.tokens.tolist()), []
        for row, start, count, samples in zip(plan.rows, plan.starts, plan.counts, plan.samples, strict=True):
            salt, context = (self.requests[row].cache_salt, self.preamble(row)), ()
            if first := max(start - self.window, 0):
                context = self.slots[self.table[row, first // self.size], first % self.size][1][:first]
                assert len(context) == first, "a slot was computed for another position"
            for position in range(min(first, self.limits.sinks)):
                sink = self.slots[self.table[row, position // self.size], position % self.size]
                assert sink == (salt, context[: position + 1]), "a sink was lost"
            for position in range(first, start + count):
                slot = self.table[row, position // self.size], position % self.size
                if position >= start:
                    token = self.embed(row, position, next(tokens))
                    self.slots[slot] = salt, (*context, self.last[row] if token < 0 else token)
                assert self.slots[slot][0] == salt, "a page crossed salts"
                assert self.slots[slot][1][:-1] == context, "a slot was computed from another prefix"
                context = self.slots[slot][1]
            if samples:
                self.last[row], self.contexts[row] = next_token(salt[1] + context, self.choices[row]), context
                sampled.append(self.last[row])
        assert next(tokens, None) is None
        return sampled


class Simulation:
    """The engine's loop, with `depth` steps in flight."""

    def __init__(self, depth=1, **limits):
        self.limits = scheduler.Limits(**limits)
        self.state, self.device, self.depth = scheduler.initial_state(self.limits), Device(self.limits), depth
        self.in_flight = collections.deque()
        self.outputs, self.finished, self.cached = collections.defaultdict(list), {}, {}

    def submit(self, *requests):
        self.state = scheduler.submit(self.state, requests)

    def abort(self, *request_ids):
        self.state = scheduler.abort(self.state, request_ids)

    def launch(self):
        self.state, plan = scheduler.schedule(self.state)
        self.in_flight.append((plan, self.device.run(plan)))
        return plan

    def land(self):
        while len(self.in_flight) > self.depth:
            self.state, events = scheduler.commit(self.state, *self.in_flight.popleft())
            for event in events:
                assert event.request_id not in self.finished
                self.outputs[event.request_id].append(event.token_id)
                self.cached[event.request_id] = event.num_cached_tokens
                if event.finish_reason:
                    self.finished[event.request_id] = event.finish_reason

    def step(self):
        plan = self.launch()
        self.land()
        return plan

    @property
    def busy(self):
        return self.state.num_running + self.state.num_waiting > 0

    def run(self, *requests):
        self.submit(*requests)
        for _ in range(5000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def work(self, plan):
        """Tokens by request id."""
        ids = [self.device.requests[row].request_id for row in plan.rows]
        return dict(zip(ids, np.asarray(plan.counts).tolist(), strict=True))
