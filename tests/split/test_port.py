"""A context server's port with no engine behind it: who gets a thread, and how a call ends."""

import contextlib
import queue
import socket
import ssl
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports, tls
from jaxserve.split import door, service, wire
from jaxserve.split.fetch import Fetch
from jaxserve.split.peers import Peer, RefusedError
from jaxserve.split.wire import Claim, Offer, Order, PeerError
from tests.server.harness import PATIENCE, eventually

INFO = SimpleNamespace(kv_instance="00" * 8, max_model_len=4096, block_size=4)
ORDER = Order(Claim(bytes(8), b""), list(range(11)), 2, 0)


@pytest.fixture
def start(secret):
    def start(own_tls=None, peers_tls=None):
        address, pulls, key = (
            stack.enter_context(ports.reserve("127.0.0.1", 0)),
            queue.SimpleQueue(),
            wire.Secret(secret),
        )
        port = service.Service(INFO, {}, key, watch, PATIENCE, pulls.put, lambda: None)
        port.start(address, own_tls)
        stack.callback(port.stop)
        return address, Peer(str(address), peers_tls, key, {}, watch, PATIENCE), pulls

    with contextlib.closing(wire.Watch()) as watch, contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def contexts(tmp_path_factory, secret):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()

    def contexts(name="127.0.0.1", trusted=authority):
        trusted.cert_pem.write_to_path(ca := str(folder / "ca"))
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(own := str(folder / "own"))
        peers = {"kv_role": "both", "context_peers": ["127.0.0.1:1"], "kv_secret_file": secret}
        options = ServerOptions(**peers, ssl_certfile=own, kv_ca_certs=ca)
        return tls.load(options)[0], tls.for_context_peers(options, options.kv_ca_certs)

    return contexts


def fetching(peer, width=1):
    paging = SimpleNamespace(form=[("float32", width), ("int32", 1)], block=lambda arrays: list(map(np.copy, arrays)))
    fetch = Fetch(ORDER, bytes(range(11 * 16)), paging, 100, lambda: None)
    (thread := threading.Thread(target=fetch.run, args=([peer],), daemon=True)).start()
    return fetch, thread


@pytest.mark.parametrize("secure", [False, True])
def test_blocks_larger_than_the_sockets_buffers_come_whole_and_in_order(start, contexts, secure):
    _, peer, pulls = start(*contexts()) if secure else start()
    sent = [np.random.default_rng(0).random((12, 2**19), np.float32), np.arange(12, dtype=np.int32)[:, None]]
    fetch, thread = fetching(peer, 2**19)
    (pull := pulls.get(timeout=PATIENCE)).replies.put(Offer(2))
    for at in range(0, 11, 2):
        pull.replies.put((SimpleNamespace(numpy=lambda at=at: [each[at : at + 2] for each in sent]), min(2, 11 - at)))
    thread.join(PATIENCE)
    keys, blocks = zip(*fetch.blocks, strict=True)
    assert (fetch.failure, fetch.pages, b"".join(keys)) == (None, 11, bytes(range(11 * 16)))
    for parts, whole in zip(zip(*blocks, strict=True), sent, strict=True):
        assert np.array_equal(np.concatenate(parts), whole[:11])


@pytest.mark.parametrize("secure", [False, True])
def test_a_cancelled_call_ends_on_both_sides_while_its_prompt_waits(start, contexts, secure):
    _, peer, pulls = start(*contexts()) if secure else start()
    fetch, thread = fetching(peer)
    pull = pulls.get(timeout=PATIENCE)
    fetch.cancel()
    thread.join(PATIENCE)
    assert fetch.done and not peer.resting and eventually(lambda: pull.closed)


def test_callers_that_never_knock_keep_no_peer_out(start, monkeypatch):
    monkeypatch.setattr(service, "MOST_CALLS", 1)
    monkeypatch.setattr(door, "_MOST_CALLERS", 4)
    monkeypatch.setattr(door, "GREETING_SECONDS", 2 * PATIENCE)
    address, peer, _ = start()
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(6)]
        idle[-1].sendall(wire.PROTOCOL)
        assert idle[0].recv(1) == b""
        with peer.call(), pytest.raises(RefusedError, match="it is full"), peer.call():
            pass


def test_a_caller_that_never_knocks_is_dropped(start, monkeypatch):
    monkeypatch.setattr(door, "GREETING_SECONDS", 0.01)
    with socket.create_connection(start()[0], PATIENCE) as idle:
        assert idle.recv(1) == b""


def test_another_protocol_or_certificate_is_no_peer(start, contexts):
    with socket.create_connection(start()[0], PATIENCE) as other:
        other.sendall(b"jaxserve pages 1".ljust(wire.KNOCK_BYTES))
        assert other.recv(2) == wire.OTHER_PROTOCOL
    own, peers = contexts()
    own.verify_mode = ssl.CERT_REQUIRED  # and it knows no authority
    for pair, cause in [
        (contexts(name="other.test"), "IP address mismatch"),
        (contexts(trusted=trustme.CA()), "certificate verify failed"),
        ((own, peers), "connection failed|ended early"),
        ((None, peers), "connection failed"),
        ((contexts()[0], None), "needs TLS|connection failed|ended early"),
    ]:
        with pytest.raises(PeerError, match=cause), start(*pair)[1].call():
            pass
