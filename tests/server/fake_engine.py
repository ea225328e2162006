"""An engine with no model, for testing what is around it. It repeats each prompt, a token a step.

A request's seed scripts what happens after its first token, and a file in the model's folder named `stall-start` or
`fail-start` what happens at warm-up. `engine-info.json` there overrides fields of its info. Adapters go through the
real store, and each adds a number of its own to every token id. `inject` makes a step fail or hang.
"""

import ctypes
import itertools
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
from safetensors.numpy import save_file

from jaxserve.adapters import Base
from jaxserve.config import EngineInfo, EngineStats
from jaxserve.engine.adapters import Adapters
from jaxserve.request import Detail, Event, end_ids

FAIL = 1  # the request alone fails
CRASH = 2  # the step raises
HOLD = 3  # it keeps its row and makes no token until `release`
EOS, VOCAB_SIZE, PAGES = 1, 512, 1000


def release(folder):
    Path(folder, "release").touch()


def inject(folder, fault):
    """Names one of `FAULTS`, which strikes the next step in which a request is held."""
    Path(folder, "next-fault").write_text(fault)
    Path(folder, "next-fault").rename(Path(folder, "fault"))


def hang(folder):
    while not Path(folder, "release").exists():
        time.sleep(0.02)


def hang_with_the_gil(folder):
    """A deadlock in native code, which no signal's handler ends."""
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    lock(mutex)


def fail(folder):
    raise RuntimeError("the device is gone")


def exhaust(folder):
    import jax.numpy as jnp

    jnp.ones(1 << 50, jnp.int8).block_until_ready()


FAULTS = {fault.__name__: fault for fault in (hang, hang_with_the_gil, fail, exhaust)}


def requests(folder):
    """Those so far that had media or an adapter."""
    log = Path(folder, "requests.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def save_adapter(folder, shift):
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 1, "target_modules": ["q_proj"], "layers_to_transform": [0]}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    a, b = np.full((1, 8), shift, np.float32), np.ones((8, 1), np.float32)
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, Path(folder, "adapter_model.safetensors"))
    return folder


def adapter_tensors(shift):
    """Triton's lora_weights and lora_config."""
    return np.array([[shift] * 8 + [1] * 8], np.float16), np.array([[1, 0, 1]], np.int32)


def _shift(adapter):
    a, _, _ = next(iter(adapter.factors.values()))
    return int(a[0, 0])


class Engine:
    plan, compiling, asleep = None, False, False

    def __init__(self, options, tokenizer, *, warm=False):
        self.folder = Path(options.model)
        sizes = dict.fromkeys(("q", "k", "v", "o", "gate", "up", "down"), (8, 8))
        base = Base(num_layers=2, sizes=sizes, joined=False, max_rank=options.max_lora_rank)
        self.adapters = Adapters(options, base if options.enable_lora else None)
        self.adapters.begin(_shift)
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
            max_loras=options.max_loras * options.enable_lora,
            max_lora_rank=options.max_lora_rank * options.enable_lora,
            adapters=self.adapters.paths(),
        )
        if (overrides := self.folder / "engine-info.json").exists():
            self.info = msgspec.convert(msgspec.to_builtins(self.info) | json.loads(overrides.read_text()), EngineInfo)
        self.live, self.made = {}, {}
        self.ledger = SimpleNamespace(
            recorder=options.replay_dir, dump=lambda cause: (self.folder / f"dumped-{cause}").touch()
        )
        if (self.folder / "fail-start").exists():
            raise MemoryError("the card is full\nand this line is not shown")
        if (self.folder / "stall-start").exists():
            (self.folder / "stalled").touch()
            hang(self.folder)

    def warm_up(self):
        pass

    @property
    def busy(self):
        return bool(self.live or self.adapters.held)

    @property
    def num_waiting(self):
        return max(len(self.live) - self.info.max_num_seqs, 0) + len(self.adapters.held)

    def submit(self, requests):
        requests = list(requests)
        for request in requests:
            if request.media or request.adapter:
                self.note(request)
        self.queue(self.adapters.admit(requests))

    def note(self, request):
        names = ("shape", "dtype", "length", "start", "encoded")
        media = [{"digest": one.digest.hex()} | {name: getattr(one, name) for name in names} for one in request.media]
        with (self.folder / "requests.jsonl").open("a") as log:
            print(
                json.dumps({"adapter": request.adapter, "prompt": request.prompt_token_ids, "media": media}), file=log
            )

    def encode(self, media):
        rows = np.concatenate([number + np.arange(one.length) / 1000 for number, one in enumerate(media)])
        return np.repeat(rows[:, None], self.info.hidden_size, 1).astype(np.float32)

    def queue(self, requests):
        for request in requests:
            assert request.request_id not in self.live
            self.live[request.request_id], self.made[request.request_id] = request, 0

    def abort(self, ids):
        ids = list(ids)
        for request_id in ids:
            if request_id not in self.adapters.held:
                del self.live[request_id]
        self.adapters.forget(ids)

    def step(self):
        time.sleep(0.0003)
        ready, refused = self.adapters.release(idle=not self.live) if self.adapters.held else ([], [])
        self.queue(ready)
        running = list(itertools.islice(self.live.values(), self.info.max_num_seqs))
        events = [event for request in running if (event := self.score_prompt(request))]
        events += [event for request in running if (event := self.advance(request))]
        self.abort(event.request_id for event in events if event.finish_reason)
        return events + refused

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
            if (fault := self.folder / "fault").exists():
                (self.folder / "struck").touch()
                FAULTS[fault.read_text()](self.folder)
            return None
        self.made[request.request_id] += 1
        token = prompt[made % len(prompt)] + (self.adapters.staged(request.adapter) if request.adapter else 0)
        full = made + 1 == params.max_tokens or len(prompt) + made + 1 == self.info.max_model_len
        reason = "stop" if token in end_ids(params, [EOS]) else "length" if full else None
        likeliest = [(100 + rank, -0.25 * rank, rank) for rank in range(1, (params.logprobs or 0) + 1)]
        return Event(
            request.request_id, token, reason, 0, None if params.logprobs is None else [(token, -8.0, 30), *likeliest]
        )

    def stats(self):
        running = min(len(self.live), self.info.max_num_seqs)
        return EngineStats(
            running_requests=running,
            waiting_requests=self.num_waiting,
            free_pages=PAGES - running,
            total_pages=PAGES,
            preemptions=0,
            compiles_since_ready=0,
            **self.adapters.in_use(running=itertools.islice(self.live, running)),
        )

    def close(self):
        (self.folder / "closed").touch()
