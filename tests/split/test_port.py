"""A context server's port with no engine behind it: who gets a thread, and how a call ends."""

import contextlib
import gc
import queue
import socket
import ssl
import struct
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import trustme
from msgspec.msgpack import encode
from msgspec.structs import replace

from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports, tls
from jaxserve.split import door, service, wire
from jaxserve.split.fetch import Fetch
from jaxserve.split.peers import Peer, RefusedError
from jaxserve.split.wire import Claim, Offer, Order, PeerError, Prompt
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
        start.port = port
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


def fetching(*peers, width=1, order=ORDER):
    paging = SimpleNamespace(form=[("float32", width), ("int32", 1)], block=lambda arrays: list(map(np.copy, arrays)))
    fetch = Fetch(order, bytes(range(11 * 16)), paging, 100, lambda: None)
    (thread := threading.Thread(target=fetch.run, args=(peers,), daemon=True)).start()
    return fetch, thread


@pytest.mark.parametrize("secure", [False, True])
def test_blocks_larger_than_the_sockets_buffers_come_whole_and_in_order(start, contexts, secure):
    _, peer, pulls = start(*contexts()) if secure else start()
    sent = [np.random.default_rng(0).random((12, 2**19), np.float32), np.arange(12, dtype=np.int32)[:, None]]
    fetch, thread = fetching(peer, width=2**19)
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
        ((own, peers), "may not trust this server's certificate"),
        ((None, peers), "may have no TLS"),
        ((contexts()[0], None), "needs? TLS"),
    ]:
        with pytest.raises(PeerError, match=cause), start(*pair)[1].call():
            pass


def test_a_knock_that_was_overheard_holds_a_call_no_longer_than_a_greeting(start, monkeypatch):
    monkeypatch.setattr(wire, "GREETING_SECONDS", 0.3)
    (address, peer, pulls), nonce = start(), bytes(wire.NONCE_BYTES)
    with socket.create_connection(address, PATIENCE / 4) as caller, caller.makefile("rb") as replies:
        caller.sendall(wire.PROTOCOL + nonce + peer.secret.proof("knock", nonce))
        assert replies.read().startswith(wire.WELCOME)  # to its end
    assert pulls.empty()


def test_a_caller_that_has_proved_itself_gets_the_whole_timeout(start, monkeypatch):
    _, peer, pulls = start()
    allowed = []
    monkeypatch.setattr(start.port, "_watch", SimpleNamespace(allow=lambda _, s: allowed.append(s), forget=id))
    fetching(peer)
    pulls.get(timeout=PATIENCE)
    assert allowed == [wire.GREETING_SECONDS, PATIENCE]


def test_the_port_outlives_a_lack_of_threads(start, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    _, peer, _ = start()
    with monkeypatch.context() as patch, pytest.raises(PeerError):
        patch.setattr(threading.Thread, "start", refuse)
        with peer.call():
            pass
    with peer.call():
        assert "can't start new thread" in caplog.text
    eventually(lambda: not start.port._calls)


def test_a_claim_fails_with_the_reason_of_the_server_that_gave_it(start, monkeypatch):
    (_, giver, pulls), (_, other, _) = start(), start()
    monkeypatch.setattr(start.port, "_info", SimpleNamespace(kv_instance="11" * 8))
    fetch, thread = fetching(giver, other)
    pulls.get(timeout=PATIENCE).replies.put(Offer(refusal="its pages have expired"))
    thread.join(PATIENCE)
    assert fetch.failure == f"{giver.address}: 'its pages have expired'"


def framed(body):
    return struct.pack("<Q", len(body)) + body


OFFER, BLOCK = framed(encode(Offer(2))), framed(bytes(8)) * 2


@pytest.mark.parametrize(
    ("stream", "hangs_up", "pages", "cause"),
    [
        (OFFER[:5], True, 0, "ended early"),
        (OFFER[:-1], False, 0, "fell silent"),
        (struct.pack("<Q", 2**63), False, 0, "the limit is 65536"),
        (framed(b""), False, 0, "cannot be read"),
        (framed(encode(Offer(3))), False, 0, "blocks of 3 pages"),
        (framed(encode(Offer(0))), False, 0, "blocks of 0 pages"),
        (OFFER + BLOCK + struct.pack("<Q", 2**63), False, 2, "wrong size"),
        (OFFER + BLOCK + framed(bytes(4)), False, 2, "wrong size"),
        (OFFER + 2 * BLOCK + BLOCK[:-1], True, 4, "ended early"),
        (OFFER + 2 * BLOCK + BLOCK[:-1], False, 4, "fell silent"),
        (OFFER + BLOCK + framed(bytes(8)) + framed(b"\xff" * 8) + BLOCK, False, 2, "out of range"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_broken_stream_keeps_its_whole_blocks_and_the_next_peer_sends_the_rest(
    start, monkeypatch, stream, hangs_up, pages, cause
):
    def send(pull, call):
        call.say(stream)
        eventually(lambda: hangs_up or call.has_ended)

    (_, sound, pulls), (_, broken, _) = start(), start()
    monkeypatch.setattr(service.Service, "_checked", lambda _, order: service.Pull(order, None))
    monkeypatch.setattr(start.port, "_send", send)
    fetch, thread = fetching(broken, sound, order=replace(ORDER, source=Prompt([5], None, None, ())))
    if cause == "fell silent":
        eventually(lambda: fetch.pages == pages and fetch._orders)
        fetch._call.time_out()
    pull = pulls.get(timeout=PATIENCE)
    assert pull.order.places == list(range(pages, 11)) and cause in broken._fault
    pull.replies.put(Offer(1))
    for _ in pull.order.places:
        pull.replies.put((SimpleNamespace(numpy=lambda: [np.ones((1, 1), kind) for kind in ("f4", "i4")]), 1))
    thread.join(PATIENCE)
    assert (fetch.failure, b"".join(keys for keys, _ in fetch.blocks)) == (None, bytes(range(11 * 16)))
    assert np.concatenate([block[1] for _, block in fetch.blocks]).ravel().tolist() == [0] * pages + [1] * (11 - pages)


def test_one_call_at_a_time_waits_for_a_host_that_answered_nothing(start):
    _, peer, pulls = start()
    with socket.create_server(("127.0.0.1", 0)) as mute:  # it accepts no one
        address, peer.address, peer.timeout = peer.address, f"127.0.0.1:{mute.getsockname()[1]}", 0.05
        with pytest.raises(PeerError, match="fell silent"), peer.call():
            pass
        peer.timeout = PATIENCE
        assert not peer.resting
        fetch, thread = fetching(peer)
        eventually(lambda: fetch._call)
        assert peer.resting
        fetch.cancel()
        thread.join(PATIENCE)
        assert not peer.resting
    peer.address = address
    fetching(peer)
    pulls.get(timeout=PATIENCE)
    assert not peer.resting


@pytest.mark.parametrize("secure", [False, True])
def test_a_port_that_stops_with_calls_open_leaves_no_thread_or_file(start, contexts, secure):
    def held():
        ours = {each for each in threading.enumerate() if each.name.startswith("jaxserve-")}
        return ours, {(each.fd, each.laddr) for each in psutil.Process().net_connections()}

    gc.collect()
    threads, files = held()
    address, peer, pulls = start(*contexts()) if secure else start()
    with socket.create_connection(address, PATIENCE) as idle, peer.call() as unread:
        fetches = [fetching(peer) for _ in range(2)]
        waiting = [pulls.get(timeout=PATIENCE) for _ in fetches]
        waiting[0].replies.put(Offer(2))
        (ordering := threading.Thread(target=unread.order, args=(ORDER,))).start()
        waiting.append(pulls.get(timeout=PATIENCE))
        waiting[2].replies.put(Offer(2))
        ordering.join(PATIENCE)
        waiting[2].replies.put((SimpleNamespace(numpy=lambda: [np.zeros((2, 2**25), np.uint8)]), 2))
        eventually(waiting[2].replies.empty)  # and its thread is stuck on a full socket
        start.port.stop()
        assert idle.recv(1) == b"" and all(pull.closed for pull in waiting)
    for fetch, thread in fetches:
        thread.join(PATIENCE)
        assert fetch.done and fetch.failure
    later = held()
    assert later[0] <= threads and later[1] <= files
