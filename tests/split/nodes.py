"""Engines that are joined over loopback as a server's are, each stepped by a thread of the test's process."""

import asyncio
import contextlib
import os
import select
import socket
import tempfile
import threading

import numpy as np

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.client import EngineClient
from jaxserve.engine.core import Engine
from jaxserve.engine.loop import StepLoop
from jaxserve.frontends.options import ServerOptions
from jaxserve.metrics.table import Table
from jaxserve.metrics.transfers import Transfers
from jaxserve.split.role import Split
from tests.server.harness import eventually

SECRET = "a secret that only these tests have"
ENGINE = {"dtype": "float32", "kv_cache_tokens": 512, "block_size": 4, "max_model_len": 160, "max_num_seqs": 4}
ENGINE |= {"max_num_batched_tokens": 16}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def prompt(seed, length=101):
    return np.random.default_rng(seed).integers(260, 500, length).tolist()


def write_secret(folder, text=SECRET):
    (folder / "secret").write_text(text + "\n")
    return str(folder / "secret")


class Node(contextlib.ExitStack):
    def __init__(self, folder, engine=None, **server):
        super().__init__()
        options, server = EngineOptions(model=folder, **ENGINE | (engine or {})), ServerOptions(**server)
        memory = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        Table.make_room(memory.fileno(), 1)
        self.counts, tokenizer = Transfers(Table(memory.fileno(), 0)), intake.tokenizer_for(options)
        self.split = Split(server, options, self.counts)
        self.callback(self.split.close)
        try:
            self.engine = Engine(self.split.engine_options, tokenizer)
            self.split.join(self.engine)
        except BaseException:
            self.close()
            raise
        self.address, (ours, theirs) = str(self.split.address), socket.socketpair()
        rules = server.check_request
        self.client = EngineClient(ours, self.engine.info, tokenizer, max_queued_requests=256, house_rules=rules)
        thread = threading.Thread(target=StepLoop(self.engine, [theirs], 256, split=self.split).run, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self.client.close, "the test has ended")

    def generate(self, prompts, params=GREEDY, **options):
        async def one(prompt):
            with await self.client.open(prompt, params, **options) as stream:
                return await stream.whole()

        async def together():
            return await asyncio.gather(*map(one, prompts))

        return asyncio.run(together())

    def alone(self, prompts, params=GREEDY, **options):
        """With nothing from the cache, and leaving nothing there for the same prompts."""
        given = [one if isinstance(one, dict) else {"prompt_token_ids": one} for one in prompts]
        return self.generate([one | {"cache_salt": os.urandom(8).hex()} for one in given], params, **options)

    def wait_until_idle(self):
        eventually(lambda: (state := self.engine.state).num_free_pages == state.limits.num_pages)
        eventually(lambda: not self.engine.busy)

    @contextlib.contextmanager
    def counting(self, **expected):
        """Checks by how much the block raises these counts. Unless it is named, `recomputed` must stay."""
        expected = {"recomputed": 0} | expected
        before = {name: getattr(self.counts, name).read() for name in expected}
        yield
        self.wait_until_idle()
        assert {name: getattr(self.counts, name).read() - before[name] for name in expected} == expected


@contextlib.contextmanager
def pair(folder, secret, engine=None, generation=None, **server):
    """The first has the role both, so that it also gives one server's answers."""
    with Node(folder, engine, kv_role="both", kv_port=0, kv_secret_file=secret, **server) as context:
        peers = {"context_peers": [context.address], "kv_secret_file": secret}
        with Node(folder, (engine or {}) | (generation or {}), kv_role="generation", **peers, **server) as node:
            yield context, node


def ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


class Relay(contextlib.ExitStack):
    """Passes TCP on to a port of this machine. It passes back only `allowance` more bytes, if that is not None."""

    def __init__(self, port):
        super().__init__()
        self.port, self.allowance, self.seen = port, None, bytearray()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address, self._closed = f"127.0.0.1:{self._listener.getsockname()[1]}", False
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self, "_closed", True)

    def cut(self):
        """Ends its connections and drops what they hold, as the death of a far end would."""
        self._cutting = True
        eventually(lambda: not self._cutting)
        self.allowance = None

    _cutting = False

    def _run(self):
        others, far = {}, set()
        while not self._closed:
            sources = [one for one in others if not (one in far and self.allowance == 0)]
            for source in select.select([self._listener, *sources], [], [], 0.02)[0]:
                if source is self._listener:
                    near = source.accept()[0]
                    try:
                        far.add(onward := socket.create_connection(("127.0.0.1", self.port)))
                        others |= {near: onward, onward: near}
                    except ConnectionError:
                        near.close()
                elif source in others and not self._pass(source, others[source], source in far):
                    others.pop(others.pop(source)).close()
            if self._cutting:
                for one in others:
                    one.close()
                others, self._cutting = {}, False

    def _pass(self, source, target, limited):
        limit = self.allowance if limited else None
        if limit == 0:
            return True
        with contextlib.suppress(ConnectionError):
            if data := source.recv(min(limit or 1 << 16, 1 << 16)):
                target.sendall(data)
                self.seen += data
                if limit:
                    self.allowance = limit - len(data)
                return True
        target.close()
        return False
