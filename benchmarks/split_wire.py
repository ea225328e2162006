"""How fast pages cross between two processes with no model: the context server's port, the checks and pinned memory.

The blocks have an 8B model's size. Times are those of the quickest round, over loopback. With no GPU, a copy into
memory that is used again stands for XLA's pinned pool.

    python benchmarks/split_wire.py --tls
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import trustme

from jaxserve.config import EngineOptions
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports, tls
from jaxserve.scheduler.pages import KEY_BYTES
from jaxserve.split import tickets, wire
from jaxserve.split.fetch import Fetch
from jaxserve.split.peers import Peer
from jaxserve.split.service import Pull, Service

BLOCK_PAGES, WIDTH, TIMEOUT = 16, 2**20, 60  # a page of 16 tokens has 2 MiB
INSTANCE = bytes(tickets.INSTANCE_BYTES)


def serve(options: ServerOptions, parent: Connection) -> None:
    array = np.resize(np.arange(1000).astype(ml_dtypes.bfloat16), (BLOCK_PAGES, WIDTH))
    block = SimpleNamespace(numpy=lambda: [array])
    info: Any = SimpleNamespace(kv_instance=INSTANCE.hex(), max_model_len=2**24, block_size=16)

    def arrived(pull: Pull) -> None:
        pull.replies.put(wire.Offer(BLOCK_PAGES))
        for _ in pull.order.places[::BLOCK_PAGES]:
            pull.replies.put((block, BLOCK_PAGES))

    service = Service(info, {}, wire.Secret(str(options.kv_secret_file)), wire.Watch(), TIMEOUT, arrived, lambda: None)
    with ports.reserve("127.0.0.1", 0) as address:
        service.start(address, tls.load(options)[0])
        parent.send(str(address))
        while parent.recv():
            parent.send(time.process_time())
        service.stop()


def measure(options: ServerOptions, blocks: int, rounds: int) -> None:
    import jax

    from jaxserve.runner.paging import Paging

    ours, theirs = (spawn := multiprocessing.get_context("spawn")).Pipe()
    (server := spawn.Process(target=serve, args=(options, theirs), daemon=True)).start()
    theirs.close()
    paging: Any = Paging(None, EngineOptions(model="-"), 2048)
    paging.block_pages, pool = BLOCK_PAGES, np.empty((1, WIDTH), ml_dtypes.bfloat16)
    paging.forward = SimpleNamespace(notes=None, travelling=[pool])
    if jax.default_backend() == "cpu":
        pinned = np.empty((BLOCK_PAGES, WIDTH), pool.dtype)
        paging.block = lambda arrays: np.copyto(pinned, *arrays)
    secret, pages = wire.Secret(str(options.kv_secret_file)), blocks * BLOCK_PAGES
    peer = Peer(ours.recv(), tls.for_context_peers(options, options.kv_ca_certs), secret, {}, wire.Watch(), TIMEOUT)
    order = wire.Order(wire.Claim(INSTANCE, b""), list(range(pages)), BLOCK_PAGES, 0)

    def clocks() -> np.ndarray:
        ours.send(True)
        return np.array([time.perf_counter(), ours.recv(), time.process_time()])

    def one_round() -> np.ndarray:
        fetch = Fetch(order, bytes(pages * KEY_BYTES), paging, 1, lambda: fetch.blocks.clear())
        began = clocks()
        fetch.run([peer])
        if fetch.pages != pages:
            raise SystemExit(fetch.failure)
        return clocks() - began

    (wall, sender, receiver), size = np.min([one_round() for _ in range(rounds)], axis=0), pages * pool.nbytes
    print(
        f"{'With' if options.ssl_certfile else 'Without'} TLS: {size / 2**20:.0f} MiB in {1e3 * wall:.0f} ms, "
        f"{size / wall / 1e9:.2f} GB/s; CPU time {1e3 * sender:.0f} ms to send and {1e3 * receiver:.0f} ms to receive"
    )
    ours.send(False)
    server.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=32, help="of 256 tokens each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tls", action="store_true", help="measure with it too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        secret, authority, own = (str(Path(folder, name)) for name in ("secret", "authority", "own"))
        Path(secret).write_text(os.urandom(16).hex())
        (issuer := trustme.CA()).cert_pem.write_to_path(authority)
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
        plain: dict[str, Any] = {"kv_role": "both", "context_peers": ["127.0.0.1:1"], "kv_secret_file": secret}
        measure(ServerOptions(**plain), args.blocks, args.rounds)
        if args.tls:
            measure(ServerOptions(**plain, ssl_certfile=own, kv_ca_certs=authority), args.blocks, args.rounds)


if __name__ == "__main__":
    main()
