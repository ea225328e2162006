"""Drives a ledger as an engine does, with no model."""

import collections
import zlib

import numpy as np

from jaxserve import InvalidInputError, SamplingParams, scheduler
from jaxserve.config import POLICIES, EngineOptions
from jaxserve.engine.ledger import Ledger
from jaxserve.replay import container, export
from jaxserve.request import Media, Request, Retention
from jaxserve.scheduler import groups, lookahead, reset, retention, transfers
from jaxserve.scheduler.plan import Verified
from jaxserve.scheduler.state import Draft, window_pages
from jaxserve.scheduler.step import commit_scored, submit_any

WORDS = [0x51C3A7 + 7919 * each for each in range(6)]  # the last two end a request
SIZES = {"num_pages": 64, "max_model_len": 64, "block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def ask(name, length, max_tokens=4, n=1, first=0, **fields):
    prompt = range(first, first + length)
    return Request(
        request_id=name, prompt_token_ids=prompt, params=SamplingParams(max_tokens=max_tokens, n=n), **fields
    )


class Loop:
    def __init__(self, folder="unused", *, steps=4096, tokens=False, **limits):
        self.limits = scheduler.Limits(**SIZES | limits)
        options = EngineOptions(model="none", replay_dir=folder, replay_steps=steps, replay_tokens=tokens)
        self.ledger = Ledger(scheduler.initial_state(self.limits), options)
        self.apply, self.pending, self.events = self.ledger.apply, None, []

    @property
    def state(self):
        return self.ledger.state

    def submit(self, *requests):
        self.apply(submit_any, list(requests))

    def plan(self):
        return self.apply(scheduler.schedule)

    def sample(self, plan):
        return np.full(plan.num_samples, 7), None

    def step(self, count=1):
        for _ in range(count):
            plan = self.plan()
            if self.pending:
                tokens, verified = self.sample(self.pending)
                self.events += self.apply(commit_scored, self.pending, tokens, {}, (), verified)
            self.pending = plan if plan.num_tokens else None

    def run(self, *requests):
        self.submit(*requests)
        for _ in range(1000):
            if not (self.pending or self.state.num_waiting or self.state.num_running):
                return self
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def recording(self, tokens=False):
        """Through the file's encoding."""
        made = export.recording(self.ledger.recorder.history.capture(), "crash", tokens=tokens)
        return container.unpack(container.pack(made), "the file")


class Traffic(Loop):
    """Every feature at random. `shift` and `secret` change all that is private, and no decision."""

    def __init__(self, seed, *, shift=0, secret="swordfish", steps=None):
        self.random, self.secret, self.words = np.random.default_rng(seed), secret, [word + shift for word in WORDS]
        pick = self.pick
        size, window, caching = pick(1, 2, 3), pick(None, None, None, 3, 8), pick(True, True, True, False)
        sinks = pick(0, 1, 4) if window else 0
        super().__init__(
            steps=steps or pick(2, 16, 40, 4096),
            block_size=size,
            window=window,
            sinks=sinks,
            max_model_len=28,
            num_pages=(3 * window_pages(window, sinks, size) if window else 30 // size) + pick(0, 3, 12),
            max_num_seqs=pick(3, 8),
            max_num_batched_tokens=pick(2, 8, 64),
            enable_prefix_caching=caching,
            batch_scheduler_policy=pick(POLICIES[0], POLICIES[0], *POLICIES),
            eos_token_ids=self.words[-1:],
            max_loras=pick(1, 2),
            num_encoder_pages=pick(8, 40),
            max_num_encoder_tokens=pick(1, 64),
            num_host_blocks=pick(0, 4, 40) * caching,
            host_block_pages=pick(1, 2),
        )
        self.drafts, self.now, self.coming, self.requests = pick(False, True), 0.0, collections.deque(), {}
        self.texts = [[self.pick(*self.words[:4]) for _ in range(16)] for _ in range(2)]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def go(self, count=10):
        for _ in range(count):
            self.arrive()
            for _ in range(self.pick(0, 1, 3, 9)):
                self.step()
                self.search()
                self.disturb()
        return self

    def arrive(self):
        pick, name, secret = self.pick, f"r{len(self.requests)}", self.secret
        prompt = pick(*self.texts)[: pick(1, 7, 16, 24)] + pick([], self.words[:1], self.words[-1:])
        n, start = pick(1, 1, 1, 2, 3), pick(0, 0, None)
        settings = {"n": n, "use_beam_search": n > 1 and pick(True, False), "ignore_eos": pick(True, False, False)}
        settings |= {"stop_token_ids": pick(None, self.words[-2:-1]), "min_tokens": pick(0, 0, 2)}
        settings |= {"prompt_logprobs": pick(None, None, None, 1), "max_tokens": pick(2, 9, 9, None)}
        settings |= {"logit_bias": {self.words[0]: 1.0}, "bad_words": [secret], "bad_words_ids": [self.words[:2]]}
        if not settings["use_beam_search"]:
            settings |= {"stop": [secret], "draft_token_ids": self.words[:2]}
        content = np.frombuffer(f"{secret} {pick(0, 1)}".encode(), np.uint8)
        media = pick((), (), (), (Media.of(content, length=min(len(prompt), 5), start=start),))
        request = Request(
            request_id=name,
            label=f"call-{name}",
            prompt_token_ids=prompt,
            params=SamplingParams(**settings),
            priority=pick(0, 0, 1),
            cache_salt=pick(None, None, None, secret),
            grammar=pick(None, secret),
            adapter=pick(None, None, None, None, f"{secret}a", f"{secret}b"),
            media=media,
            banned_first=tuple(self.words[:1]),
            retention=pick((), (), (Retention(pick(None, 0), pick(None, 9), pick(0, 90), pick(None, 5.0)),)),
        )
        self.requests[name] = request
        self.ledger.held("grammar", [request], [] if request.grammar else [request])
        try:
            keys = transfers.keys_of(request, self.limits)
            if keys and not pick(*range(4)):
                self.coming.append(self.apply(transfers.expect, name, keys) or b"")
            elif keys and not pick(*range(6)):
                self.apply(transfers.pin, f"kept:{name}", keys)
            self.submit(request)
        except InvalidInputError as error:
            assert "the cache holds only" in str(error)
            self.apply(scheduler.abort, [name])

    def plan(self):
        self.now += 1
        if retention.is_in_use(self.state):
            self.apply(retention.advance, self.now)
        if self.coming and self.pick(True, False):
            self.apply(transfers.arrive, self.coming.popleft() + bytes(16))
        plan = super().plan()
        if self.drafts and plan.num_tokens:
            drafts = self.random.integers(4, size=plan.num_seqs) * (self.state.columns.beam[plan.rows] == 0)
            plan = self.apply(lookahead.extend, plan, lookahead.Wanted(drafts, drafts, drafts == 3))
        self.coming += [keys for _, keys in self.apply(transfers.moves, self.pick(0, 2))[1]]
        return plan

    def sample(self, plan):
        """A token follows from its text, so that equal prompts give equal pages of output."""
        draft, tokens, verified = Draft(self.state), [], None
        rows = plan.rows[plan.samples].tolist()
        if plan.lookahead:
            drafts = plan.lookahead.drafts[plan.samples]
            verified = Verified(drafts, self.random.integers(drafts + 1))
        for row, accepted in zip(rows, verified.accepted if verified else [0] * len(rows), strict=True):
            job = draft.jobs[row]
            text = np.frombuffer(job.prompt + draft.output(row), "<i4").tolist() if job else []
            for _ in range(accepted + 1):
                draw = zlib.crc32(bytes(map(self.words.index, text)))
                text.append(self.words[draw % 4 if draw % 7 else 4 + draw % 2])
                tokens.append(text[-1] if self.random.integers(60) else -1)
            if job and len(text) > 8 and not self.random.integers(8):
                self.texts.append(text)  # a later turn of the same talk
        return np.array(tokens, np.int32), verified

    def search(self):
        for name, rows in self.state.groups.items():
            if not groups.all_beams_offered(self.state, name):
                continue
            if self.state.columns.known[rows[0]] + 1 >= self.state.columns.limit[rows[0]]:
                self.apply(scheduler.abort, [name])
            else:
                parents = [self.pick(0, beam) for beam in range(len(rows))]
                self.apply(groups.fork_beams, name, parents, [self.pick(*self.words[:2]) for _ in rows])

    def disturb(self):
        name, draw = self.pick(*self.requests), self.random.integers(80)
        if draw < 3:
            self.apply(scheduler.abort, [name])
        elif draw < 9 and self.requests[name].params.n > 1 and not self.requests[name].params.use_beam_search:
            self.apply(groups.abort_choice, name, self.pick(0, 1))
        elif 9 <= draw < 20:
            self.apply(transfers.release, [*self.state.pins, *list(self.state.inbound)[:1]])
        elif draw == 20:
            self.apply(reset.drop_cache)
