"""Starts a shard, and calls it as TGI's router does: its start, block allocator, prefix cache and batching loop."""

import itertools
import random
import subprocess
import sys
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from tokenizers import Tokenizer

from jaxserve.shard import generate_pb2 as pb
from tests.server.harness import PATIENCE, environment, eventually

NEUTRAL = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
EVERY_SAMPLER = {
    **{"temperature": 0.9, "top_k": 10, "top_p": 0.9, "typical_p": 0.9},
    **{"repetition_penalty": 1.2, "frequency_penalty": 0.1, "watermark": True},
}
BLOCK = 16


class Shard:
    def __init__(self, model, *flags, **variables):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own paths may be too long for a socket
        self.socket, self._log = Path(self._folder.name, "shard-0"), Path(self._folder.name, "log")
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        flags = f"--shard-uds-path={self._folder.name}/shard", f"--compile-cache-dir={self._folder.name}/jit", *flags
        variables["JAX_COMPILATION_CACHE_DIR"] = ""  # a CPU cannot use both
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "tests.shard.launch", "serve", str(model), *flags]
            self.process = subprocess.Popen(command, stderr=log, env=environment(fake=False) | variables)

    def __enter__(self):
        eventually(lambda: self.socket.exists() or self.process.poll() is not None)  # as TGI's launcher waits
        assert self.process.poll() is None, self.log
        self._channel = grpc.insecure_channel(f"unix:{self.socket}", [("grpc.max_receive_message_length", -1)])
        return self

    def __exit__(self, *exception):
        self._channel.close()
        self.process.kill()
        self.process.wait()
        print(self.log)  # pytest shows it beside a failure
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def raw(self, name, message):
        return self._channel.unary_unary(f"/generate.v3.TextGenerationService/{name}")(message, timeout=PATIENCE)

    def call(self, name, **fields):
        message = getattr(pb, f"{name}Request")(**fields)
        return getattr(pb, f"{name}Response").FromString(self.raw(name, message.SerializeToString()))

    def warm_up(self, count, length, new_tokens, **limits):
        """With the batch of TGI's own test: one id, no blocks, and a PNG that is labelled as a JPEG."""
        filler = request("_test " * length, new_tokens, EVERY_SAMPLER, truncate=length, prefill_logprobs=True)
        filler.top_n_tokens = 20
        filler.input_chunks.chunks.add(image=pb.Image(data=b"\x89PNG\r\n\x1a\n", mimetype="image/jpeg;base64"))
        batch = pb.Batch(requests=[filler] * count, size=count, max_tokens=length)
        return self.call("Warmup", batch=batch, **{"max_prefill_tokens": count * length} | limits)


def request(text, new_tokens, chooser=None, *, stop=(), ignore_eos=None, **fields):
    chooser = NEUTRAL | (chooser or {})
    ignore_eos = "grammar" not in chooser if ignore_eos is None else ignore_eos
    return pb.Request(
        inputs="unused, as there are chunks",
        input_chunks=pb.Input(chunks=[pb.InputChunk(text=text)]),
        parameters=pb.NextTokenChooserParameters(**chooser),
        stopping_parameters={"max_new_tokens": new_tokens, "stop_sequences": stop, "ignore_eos_token": ignore_eos},
        **{"truncate": 2047, "add_special_tokens": True} | fields,
    )


@dataclass
class Entry:
    request: pb.Request
    prompt: list
    leaves_after: int | None  # tokens, when its client hangs up
    generations: list = field(default_factory=list)

    @property
    def ids(self):
        return [token for generation in self.generations for token in generation.tokens.ids]

    @property
    def logprobs(self):
        return [logprob for generation in self.generations for logprob in generation.tokens.logprobs]

    @property
    def end(self):
        assert self.generations[-1].HasField("generated_text")
        return self.generations[-1].generated_text


class Router:
    """Without `merges`, it is a router from before chunking, which joins batches only in Decode."""

    image_tokens = 0  # its count for any image

    def __init__(self, shard, capacity, budget, *, merges=True, caches=True):
        self.shard, self.budget, self.merges, self.caches = shard, budget, merges, caches
        self.free = list(range(1, capacity // BLOCK))
        random.Random(0).shuffle(self.free)
        self.trie = {}  # from the tokens up to a block's end to that block, which is never evicted here
        self.queue, self.entries, self.batch = deque(), {}, None
        self._ids = itertools.count()

    def submit(self, message, *, leaves_after=None):
        message.id = next(self._ids)
        chunks = message.input_chunks.chunks
        text = "".join("<image>" * self.image_tokens if chunk.HasField("image") else chunk.text for chunk in chunks)
        prompt = self.shard.tokenizer.encode(text, add_special_tokens=message.add_special_tokens).ids
        self.queue.append(entry := Entry(message, prompt[-message.truncate :], leaves_after))
        return entry

    def run(self, *messages):
        entries = [self.submit(message) for message in messages]
        while self.queue or self.batch:
            self.turn()
        return entries

    def turn(self):
        """Takes in what fits, then decodes."""
        batches = [self.batch] if self.batch else []
        if new := self.next_batch(self.budget - sum(batch.current_tokens for batch in batches)):
            cached = batches.pop() if batches and self.merges else None
            batches += filter(None, [self._receive(self.shard.call("Prefill", batch=new, cached_batch=cached))])
        self.batch = self._receive(self.shard.call("Decode", batches=batches)) if batches else None

    def next_batch(self, budget):
        requests, budget = [], -(-budget // BLOCK) * BLOCK
        while self.queue and budget > 0 and self._allocate(self.queue[0]):
            entry = self.queue.popleft()
            message, self.entries[entry.request.id] = entry.request, entry
            if (rest := len(entry.prompt) - message.cache_len) > budget:
                message.chunk_len = budget
            requests.append(message)
            budget -= rest
        return pb.Batch(id=next(self._ids), requests=requests, size=len(requests)) if requests else None

    def drop(self, request_id):
        """Its prompt's blocks join the prefix cache, whatever became of it."""
        entry = self.entries.pop(request_id)
        prefixes = self._prefixes(entry)
        for prefix, block in itertools.zip_longest(prefixes, entry.request.blocks):
            if prefix is None or self.trie.setdefault(prefix, block) != block:
                self.free.append(block)

    def _prefixes(self, entry):
        ends = () if entry.request.prefill_logprobs or not self.caches else range(BLOCK, len(entry.prompt) + 1, BLOCK)
        return [hash(tuple(entry.prompt[:end])) for end in ends]

    def _allocate(self, entry):
        message = entry.request
        slots = len(entry.prompt) + message.stopping_parameters.max_new_tokens - 1
        blocks = list(itertools.takewhile(bool, map(self.trie.get, self._prefixes(entry))))
        if (count := -(-slots // BLOCK) - len(blocks)) > len(self.free):
            assert self.entries, "it can never run"
            return False
        message.cache_len = min(len(blocks) * BLOCK, len(entry.prompt) - 1)
        message.blocks.extend(blocks + [self.free.pop() for _ in range(count)])
        message.slots.extend([block * BLOCK + offset for block in message.blocks for offset in range(BLOCK)][:slots])
        return True

    def _receive(self, reply):
        for generation in reply.generations:
            entry = self.entries[generation.request_id]
            assert len(generation.tokens.ids) == 1
            entry.generations.append(generation)
            if generation.HasField("generated_text") or len(entry.generations) == entry.leaves_after:
                self.drop(generation.request_id)
        if not reply.HasField("batch"):
            return None
        kept = [name for name in reply.batch.request_ids if name in self.entries]
        if len(kept) == reply.batch.size:
            return reply.batch
        if kept:
            return self.shard.call("FilterBatch", batch_id=reply.batch.id, request_ids=kept).batch
        self.shard.call("ClearCache", id=reply.batch.id)
        return None
