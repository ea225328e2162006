"""Nothing private is in a file, and nothing that depends on it."""

import zlib

import msgspec
import pytest

from jaxserve.replay import container, story
from jaxserve.replay.lives import Lives
from jaxserve.replay.schema import unpacked
from jaxserve.scheduler import transfers
from jaxserve.scheduler.pages import split_keys
from tests.replay.traffic import WORDS, Traffic


def planted(traffic):
    """In each form that the encoding could give them."""
    forms = [b"swordfish", *(form for w in WORDS for form in (w.to_bytes(4, "little"), w.to_bytes(4), b"%d" % w))]
    forms += [medium.digest for request in traffic.requests.values() for medium in request.media]
    single = [request for request in traffic.requests.values() if request.params.n == 1]
    keys = b"".join(transfers.keys_of(request, traffic.limits) for request in single)
    return forms + [key[:8] for key in split_keys(keys).tolist()]


def body(recording):
    return zlib.decompress(container.pack(recording)[60:])


@pytest.mark.parametrize("seed", range(6))
def test_no_planted_value_is_in_the_file_and_other_secrets_give_the_same_one(seed):
    traffic = Traffic(seed).go()
    assert not [form for form in planted(traffic) if form in body(traffic.recording())]

    def timeless(recording):
        steps = [msgspec.structs.replace(step, at=0) for step in recording.steps]
        return body(msgspec.structs.replace(recording, epoch=0, steps=steps))

    assert timeless(traffic.recording()) == timeless(Traffic(seed, shift=12345, secret="other").go().recording())


def test_tokens_are_there_when_asked_for():
    traffic = Traffic(45, steps=4096).go()
    recording = traffic.recording(tokens=True)
    assert WORDS[0].to_bytes(4, "little") in body(recording) and b"swordfish" not in body(recording)
    plain = [
        (n, each) for n, each in enumerate(recording.names) if each.outputs and traffic.requests[each.id].params.n == 1
    ]
    assert plain
    for number, name in plain:
        output = [event.token_id for event in traffic.events if event.request_id == name.id and not event.error]
        prompt = traffic.requests[name.id].prompt_token_ids
        assert (unpacked(name.prompt).tolist(), unpacked(name.outputs[0]).tolist()) == (prompt, output)
        assert list(story.tell(Lives(recording), number))[-2:] == [f"  prompt: {prompt}", f"  output 0: {output}"]
