"""Streams of messages give what was sent, however they are cut."""

import contextlib
import json
import socket
import struct

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.bench.openai_driver import EventReader
from jaxserve.engine.link import Link, Message
from jaxserve.replicas.gateway import merged
from jaxserve.split.connection import Connection
from jaxserve.split.wire import Offer, Order, PeerError, Prompt
from tests.conftest import examples
from tests.parsers.inputs import cut, damaged, sizes, value_or
from tests.text.test_reply_parsers import BITS, WRITERS, parse

CALLS = [("add", {}), ("add", {"a": '}"', "b": [{}]}), ("other", {"name": "é"})]


class Note(Message):
    content: bytes


@examples(40)
@given(st.lists(st.integers(0, 20) | st.integers(2**18 - 20, 2**18 + 20), max_size=4), sizes, st.integers(0, 12))
def test_a_link_gives_each_whole_message_and_none_that_was_cut_off(lengths, sizes, lost):
    notes = [Note(bytes([number]) * length) for number, length in enumerate(lengths)]
    stream = b"".join(framed(msgspec.msgpack.encode(note)) for note in notes)
    lost = min(lost, 8)  # less than any message
    theirs, ours = socket.socketpair()
    with theirs, ours:
        link, received = Link(ours, Note), []
        for piece in cut(stream[: len(stream) - lost], [*sizes, 50_000] if len(stream) > 999 else sizes):
            theirs.sendall(piece)
            received += link.receive() + link.receive()  # a large message's end is read by itself
        theirs.close()
        while (more := link.receive()) is not None:
            received += more
    assert received == (notes[:-1] if lost else notes)


@examples(40)
@given(st.lists(st.text(), max_size=4), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", " "]), sizes)
def test_events_are_read_however_they_are_cut(texts, end, space, sizes):
    events = [json.dumps(text, ensure_ascii=False) for text in texts]
    stream = "".join(f": data: a comment{end}data:{space}{event}{end}{end}" for event in [*events, "[DONE]"]).encode()
    reader = EventReader()
    assert [json.loads(data) for piece in cut(stream, sizes) for data in reader.feed(piece)] == texts


@examples(20)
@given(st.lists(st.text('a "\\\n{}#,') | st.just("\n# HELP "), min_size=1, max_size=3))
def test_replicas_metrics_keep_their_labels_whatever_those_hold(labels):
    pages = []
    for number, label in enumerate(labels):
        registry = CollectorRegistry()
        Gauge("named", "One.", ["model"], registry=registry).labels(label).set(number)
        Gauge("bare", "Another.", registry=registry).set(-number)
        pages.append((str(number), generate_latest(registry).decode()))
    named, bare = (family.samples for family in text_string_to_metric_families(merged(pages)))
    assert [(one.labels, one.value) for one in named] == [
        ({"model": label, "replica": str(number)}, number) for number, label in enumerate(labels)
    ]
    assert [(one.labels, one.value) for one in bare] == [({"replica": str(n)}, -n) for n in range(len(labels))]


@examples(80)
@given(st.sampled_from(list(WRITERS)), st.lists(st.sampled_from(CALLS), min_size=1, max_size=2), sizes, st.data())
def test_a_call_that_is_nearly_right_parses_alike_in_pieces(style, calls, sizes, data):
    order = data.draw(st.sampled_from([1, -1]))
    objects = [json.dumps(dict([("name", name), ("arguments", given)][::order])) for name, given in calls]
    written = WRITERS[style](objects, [(name, json.dumps(given)) for name, given in calls])
    text = data.draw(damaged(written.encode(), [bit.encode() for bit in BITS])).decode(errors="replace")
    content, found = parse(form := style.partition(",")[0], text, sizes)
    assert (content, found) == parse(form, text)
    assert found or content == text


def framed(body):
    return struct.pack("<Q", len(body)) + body


@contextlib.contextmanager
def connection_that_got(stream):
    theirs, ours = socket.socketpair()
    with theirs, ours:
        theirs.sendall(stream)
        theirs.close()
        yield Connection(ours)


@examples(30)
@given(st.text(), arrays.arrays(st.sampled_from([np.int8, np.float16, np.float32]), arrays.array_shapes(max_side=4)))
def test_a_peers_message_and_pages_are_read_as_they_were_sent(refusal, pages):
    stream = framed(msgspec.msgpack.encode({"refusal": refusal})) + framed(pages.tobytes())
    with connection_that_got(stream) as connection:
        assert connection.message(Offer, 9999) == Offer(refusal=refusal)
        connection.fill(filled := np.empty_like(pages))
    assert filled.tobytes() == pages.tobytes()


@examples(80)
@given(st.booleans(), st.data())
def test_any_bytes_of_a_peer_are_a_message_or_its_error(length_too, data):
    body = msgspec.msgpack.encode(Order(Prompt([5, 300], "salt", None, ()), [0, 1], 4, 0))
    # msgpack's headers of a vast array, map, string and extension, and deep nesting.
    words = [*(bytes([kind]) + b"\x7f\xff\xff\xff" for kind in b"\xdd\xdf\xdb\xc9"), b"\x91" * 20_000, b"\xff"]
    stream = data.draw(damaged(framed(body))) if length_too else framed(data.draw(damaged(body, words)))
    with connection_that_got(stream) as connection, value_or(PeerError):
        assert isinstance(connection.message(Order, 1 << 20), Order)
