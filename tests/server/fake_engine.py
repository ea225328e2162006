"""An engine with no model, for testing what is around it. It repeats each prompt, a token a step.

A request's seed scripts what happens after its first token, and a file in the model's folder named `stall-start` or
`fail-start` what happens at warm-up.
"""

import itertools
import os
import time
from pathlib import Path

from jaxserve.config import EngineInfo, EngineStats
from jaxserve.request import Detail, Event, end_ids

FAIL = 1  # the request alone fails
CRASH = 2  # the step raises
HOLD = 3  # it keeps its row and makes no token until `release`
EOS, VOCAB_SIZE, PAGES = 1, 512, 1000


def release(folder):
    Path(folder, "release").touch()


class Engine:
    plan = None

    def __init__(self, options, tokenizer, *, warm=False):
        self.folder = Path(options.model)
        self.info = EngineInfo(
            model=options.model,
            dtype="float32",
            device=f"fake, with {os.environ.get('XLA_CLIENT_MEM_FRACTION')} of the card",
            attention="none",
            vocab_size=VOCAB_SIZE,
            eos_token_ids=(EOS,),
            max_model_len=options.max_model_len or 1 << 20,
            max_num_seqs=options.max_num_seqs or 8,
            max_num_batched_tokens=64,
            block_size=16,
            kv_cache_tokens=16 * PAGES,
        )
        self.live, self.made = {}, {}
        if (self.folder / "fail-start").exists():
            raise MemoryError("the card is full\nand this line is not shown")
        if (self.folder / "stall-start").exists():
            (self.folder / "stalled").touch()
            while not (self.folder / "release").exists():
                time.sleep(0.02)

    def warm_up(self):
        pass

    @property
    def busy(self):
        return bool(self.live)

    @property
    def num_waiting(self):
        return max(len(self.live) - self.info.max_num_seqs, 0)

    def submit(self, requests):
        for request in requests:
            assert request.request_id not in self.live
            self.live[request.request_id], self.made[request.request_id] = request, 0

    def abort(self, ids):
        for request_id in ids:
            del self.live[request_id]

    def step(self):
        time.sleep(0.0003)
        running = list(itertools.islice(self.live.values(), self.info.max_num_seqs))
        events = [event for request in running if (event := self.score_prompt(request))]
        events += [event for request in running if (event := self.advance(request))]
        self.abort(event.request_id for event in events if event.finish_reason)
        return events

    def score_prompt(self, request):
        if request.params.prompt_logprobs is None or self.made[request.request_id]:
            return None
        scores = [[(token, -8.0, 30)] for token in request.prompt_token_ids[1:]]
        detail = Detail(prompt_count=len(request.prompt_token_ids), prompt_logprobs=scores)
        return Event(request.request_id, None, detail=detail)

    def advance(self, request):
        params, prompt, made = request.params, request.prompt_token_ids, self.made[request.request_id]
        if made and params.seed == FAIL:
            return Event(request.request_id, None, "error", error="the logits were NaN")
        if made and params.seed == CRASH:
            raise RuntimeError("the device is gone")
        if made and params.seed == HOLD and not (self.folder / "release").exists():
            return None
        self.made[request.request_id] += 1
        token = prompt[made % len(prompt)]
        full = made + 1 == params.max_tokens or len(prompt) + made + 1 == self.info.max_model_len
        reason = "stop" if token in end_ids(params, [EOS]) else "length" if full else None
        likeliest = [(100 + rank, -0.25 * rank, rank) for rank in range(1, (params.logprobs or 0) + 1)]
        return Event(
            request.request_id, token, reason, 0, None if params.logprobs is None else [(token, -8.0, 30), *likeliest]
        )

    def stats(self):
        running = len(self.live) - self.num_waiting
        return EngineStats(
            running_requests=running,
            waiting_requests=self.num_waiting,
            free_pages=PAGES - running,
            total_pages=PAGES,
            preemptions=0,
            compiles_since_ready=0,
        )

    def close(self):
        (self.folder / "closed").touch()
