"""A router's call sequences, against the model in float64 NumPy."""

import json
import math
import os
import random
import re
import signal
import socket
import sys
import tempfile

import numpy as np
import pytest
from scipy import special

from jaxserve.config import EngineOptions
from jaxserve.errors import CheckpointError
from jaxserve.frontends.options import ServerOptions
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.process import serve_shard
from tests.checkpoints import EOS, TOKENIZER_SIZE, WORDS
from tests.models.dense import Dense
from tests.server.harness import fails
from tests.shard.conftest import POISON
from tests.shard.router import BLOCK, EVERY_SAMPLER, Router, Shard, request

BUDGET, LAST_ID = 24, 2**64 - 1


@pytest.fixture(scope="module")
def capacity(shard):
    reply = shard.warm_up(1, BUDGET, 1)
    assert (reply.max_input_tokens, reply.max_total_tokens) == (2047, 2048)  # the model's, as none were sent
    return reply.max_supported_total_tokens


@pytest.fixture
def router(shard, capacity):
    shard.call("ClearCache")
    compiles = shard.log.count("Finished XLA compilation")
    yield Router(shard, capacity, BUDGET)
    assert shard.log.count("Finished XLA compilation") == compiles > 0


@pytest.fixture(scope="module")
def dense(model):
    return Dense(model)


def text(seed, words=200):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def sized(seed, tokens, new_tokens, chooser=None, **fields):
    return request(text(seed), new_tokens, chooser, truncate=tokens, **fields)


def output_logits(dense, entry):
    return dense.logits(entry.prompt + entry.ids[:-1])[len(entry.prompt) - 1 :]


def assert_greedy(dense, *entries):
    for entry in entries:
        logprobs = special.log_softmax(output_logits(dense, entry), axis=1)
        assert entry.ids == logprobs[:, :TOKENIZER_SIZE].argmax(axis=1).tolist()
        np.testing.assert_allclose(entry.logprobs, logprobs[range(len(logprobs)), entry.ids], atol=1e-3)


def check_health(shard):
    probe = request("liveness", 1, id=LAST_ID, truncate=1, blocks=[0], slots=[0])
    reply = shard.call("Prefill", batch=pb.Batch(id=LAST_ID, requests=[probe], size=1))
    assert [generation.request_id for generation in reply.generations] == [LAST_ID] and not reply.HasField("batch")


def test_the_start(shard):
    assert list(shard.call("ServiceDiscovery").urls) == [f"unix://{shard.socket}"]
    shard.call("ClearCache")
    shard.call("Health")
    # By its bytes, since the router's field numbers are not ours to choose.
    info = b"\x12\x0dtorch.float32\x1a\x04cuda\x30\x01\x38\x01\x42\x05paged\x48\x10"
    assert shard.raw("Info", b"") == info


def test_a_batch_lists_ended_requests_until_it_is_filtered(shard, router, dense):
    short, long = router.submit(sized(1, 5, 1)), router.submit(sized(2, 15, 3))
    batch = router.next_batch(BUDGET)
    reply = shard.call("Prefill", batch=batch)
    assert reply.batch == pb.CachedBatch(id=batch.id, request_ids=[0, 1], size=2, max_tokens=48, current_tokens=1)
    assert [one.HasField("generated_text") for one in reply.generations] == [True, False]
    assert reply.total_ns >= reply.forward_ns + reply.decode_ns > 0 and not reply.HasField("concat_ns")
    short.generations, long.generations = [reply.generations[0]], [reply.generations[1]]
    kept = shard.call("FilterBatch", batch_id=batch.id, request_ids=[1]).batch
    assert kept == pb.CachedBatch(id=batch.id, request_ids=[1], size=1, max_tokens=32, current_tokens=1)
    for _ in range(2):
        reply = shard.call("Decode", batches=[kept])
        long.generations += reply.generations
    assert not reply.HasField("batch") and not long.end.HasField("seed")
    assert (long.end.finish_reason, long.end.generated_tokens) == (pb.FINISH_REASON_LENGTH, 3)
    assert long.end.text == shard.tokenizer.decode(long.ids) == "".join(one.tokens.texts[0] for one in long.generations)
    assert_greedy(dense, short, long)


def test_chunks_follow_the_budget_and_give_nothing_until_the_last(shard, router, dense):
    running, long = router.submit(sized(3, 4, 9)), sized(4, 70, 1, prefill_logprobs=True, chunk_len=10)
    first = shard.call("Prefill", batch=router.next_batch(BUDGET))
    entry = router.submit(long)
    replies = [shard.call("Prefill", batch=router.next_batch(1000), cached_batch=first.batch)]
    replies += [shard.call("Decode", batches=[replies[0].batch]) for _ in range(3)]
    assert replies[0].batch.id == first.batch.id and replies[0].HasField("concat_ns")
    assert [reply.batch.current_tokens for reply in replies] == [24, 24, 1 + 14, 1]
    assert [len(reply.generations) for reply in replies] == [1, 1, 1, 2]
    running.generations = [reply.generations[0] for reply in (first, *replies)]
    entry.generations = [replies[-1].generations[1]]
    assert_greedy(dense, running, entry)

    prefill, logprobs = entry.generations[0].prefill_tokens, special.log_softmax(dense.logits(entry.prompt), axis=1)
    assert list(prefill.ids) == entry.prompt and math.isnan(prefill.logprobs[0]) and not prefill.is_special
    assert "".join(prefill.texts) == shard.tokenizer.decode(entry.prompt)
    np.testing.assert_allclose(prefill.logprobs[1:], logprobs[range(69), entry.prompt[1:]], atol=1e-3)


def test_cached_prefixes_are_used_after_their_requests_have_gone(shard, router, dense):
    (whole,) = router.run(sized(5, 3 * BLOCK, 2))
    shard.call("ClearCache")
    start = shard.tokenizer.decode(whole.prompt)
    full, longer = (
        router.submit(sized(5, 3 * BLOCK, 4)),
        router.submit(request(start + " the", 4, add_special_tokens=False)),
    )
    batch = router.next_batch(BUDGET)
    assert [message.cache_len for message in batch.requests] == [3 * BLOCK - 1, 3 * BLOCK]
    for message in batch.requests:
        message.chunk_len = 1
    reply = shard.call("Prefill", batch=batch)
    full.generations, longer.generations = ([generation] for generation in reply.generations)
    router.batch = reply.batch
    router.run()
    assert_greedy(dense, full, longer)


def test_blocks_that_were_never_filled_are_not_trusted(shard, router, dense):
    """The router caches the blocks of a prompt that failed after its first chunk."""
    failed = router.submit(sized(6, 60, 2))
    batch = router.next_batch(BLOCK)
    assert not shard.call("Prefill", batch=batch).generations
    shard.call("ClearCache", id=batch.id)
    router.drop(failed.request.id)
    (entry,) = router.run(sized(6, 60, 3))
    assert entry.request.cache_len == 3 * BLOCK
    assert_greedy(dense, entry)


@pytest.mark.parametrize("merges", [True, False])
def test_traffic_changes_no_token(shard, router, dense, merges):
    """More requests than rows, shared prefixes, hang-ups, and health checks that must take a row."""
    choose, entries, router.merges = random.Random(merges), [], merges
    choosers = [
        {},
        {},
        EVERY_SAMPLER | {"seed": 7},
        {"repetition_penalty": 1.3},
        {"grammar_type": 2, "grammar": "[a-z ]{60}"},
    ]
    most = 0
    while len(entries) < 24 or router.batch or router.queue:
        for _ in range(choose.choice([0, 1, 4]) if len(entries) < 24 else 0):
            prompt = (
                text(choose.randrange(2), 20 * choose.randrange(2)) + " " + text(choose.random(), choose.randrange(6))
            )
            message = request(prompt, choose.randrange(1, 14), choose.choice(choosers))
            entries.append(router.submit(message, leaves_after=choose.choice([None, None, 2])))
        router.turn()
        most = max(most, len(router.entries))
        if choose.random() < 0.3:
            check_health(shard)
    assert most > 4 and any(entry.request.cache_len for entry in entries) and not router.entries
    for entry in entries:
        if entry.request.parameters == request("", 1).parameters:
            assert_greedy(dense, entry)
        else:
            alone = pb.Request.FromString(entry.request.SerializeToString())
            for name in ("blocks", "slots", "chunk_len"):
                alone.ClearField(name)
            assert router.run(alone)[0].ids[: len(entry.ids)] == entry.ids


def test_logprobs_are_taken_after_the_samplers(router, dense):
    chooser = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "frequency_penalty": 2, "seed": LAST_ID}
    (entry,) = router.run(sized(7, 30, 6, chooser, top_n_tokens=5))
    assert entry.end.seed == LAST_ID
    for place, logits in enumerate(output_logits(dense, entry)):
        counts = np.bincount(entry.prompt + entry.ids[:place], minlength=len(logits))
        logits = np.where(counts > 0, np.where(logits < 0, logits * 1.5, logits / 1.5), logits)
        logits = (logits - 2 * counts / counts.sum())[:TOKENIZER_SIZE]
        kept = logits.argsort()[:-4:-1]
        (top,), logprobs = entry.generations[place].top_tokens, special.log_softmax(logits[kept] / 0.5)
        assert list(top.ids) == kept.tolist() and len(top.texts) == len(top.is_special) == 3
        np.testing.assert_allclose(top.logprobs, logprobs, atol=1e-3)
        assert entry.logprobs[place] == top.logprobs[kept.tolist().index(entry.ids[place])]


def test_stops_and_grammars(router):
    (plain,) = router.run(sized(8, 9, 8))
    stop = "".join(generation.tokens.texts[0] for generation in plain.generations[2:4])
    schema = {
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
        "type": "object",
    }
    # A router sends a schema as an expression in this style.
    made = r'\{[ ]?"a\-\#"[ ]?:[ ]?"([^"\\\x00-\x1F\x7F-\x9F]|\\["\\/bfnrt]){1,3}"[ ]?\}'
    stopped, matched, typed, converted = router.run(
        sized(8, 9, 8, stop=[stop]),
        sized(8, 9, 20, {"grammar_type": pb.GRAMMAR_TYPE_REGEX, "grammar": r"\d{3}"}),
        sized(8, 9, 200, {"grammar_type": pb.GRAMMAR_TYPE_JSON, "grammar": json.dumps(schema)}),
        sized(8, 9, 40, {"grammar_type": pb.GRAMMAR_TYPE_REGEX, "grammar": made}),
    )
    assert 1 <= len(json.loads(converted.end.text)["a-#"]) <= 3
    assert stopped.ids == plain.ids[:4] and stopped.end.text.endswith(stop)
    assert stopped.end.finish_reason == pb.FINISH_REASON_STOP_SEQUENCE
    assert re.fullmatch(r"\d{3}", matched.end.text) and matched.end.finish_reason == pb.FINISH_REASON_EOS_TOKEN
    last = matched.generations[-1].tokens
    assert (
        last.is_special[0] and last.texts[0] in ("</s>", "<|end|>") and matched.end.generated_tokens == len(matched.ids)
    )
    assert json.loads(typed.end.text) in ({"a": True}, {"a": False})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (sized(9, 20, 2, blocks=[1]), "need 2 blocks, but it has 1"),
        (sized(9, 20, 2, blocks=[1, 1]), "blocks must be all different"),
        (sized(9, 20, 2, blocks=[1, 2**32 - 1]), "each of blocks"),
        (sized(9, 20, 2029), "more than max_total_tokens"),
        (sized(9, 20, 0), "max_new_tokens"),
        (sized(9, 20, 2, top_n_tokens=21), "top_n_tokens"),
        (sized(9, 20, 2, adapter_id="mine"), "adapter_id"),
        (sized(9, 20, 2, {"temperature": math.nan}), "temperature"),
        (sized(9, 20, 2, {"grammar_type": pb.GRAMMAR_TYPE_REGEX, "grammar": "("}), "regex cannot be used"),
        (sized(9, 20, 2, {"grammar_type": 9}), "grammar_type"),
        (request("", 2, add_special_tokens=False), "at least one token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_harms_no_other(shard, router, dense, message, cause):
    message.id = 99
    with fails("INTERNAL", cause):
        shard.call("Prefill", batch=pb.Batch(id=99, requests=[message]))
    shard.call("ClearCache", id=99)

    good = router.submit(sized(10, 5, 3))
    first = shard.call("Prefill", batch=router.next_batch(BUDGET))
    reply = shard.call("Prefill", batch=pb.Batch(id=99, requests=[message]), cached_batch=first.batch)
    second, refusal = reply.generations
    assert (refusal.request_id, refusal.tokens.ids[0], refusal.generated_text.text) == (99, EOS, "")
    assert cause in refusal.tokens.texts[0] and refusal.generated_text.finish_reason == pb.FINISH_REASON_EOS_TOKEN
    good.generations = [*first.generations, second]
    router.batch = shard.call("FilterBatch", batch_id=reply.batch.id, request_ids=[good.request.id]).batch
    router.run()
    assert len(good.ids) == 3
    assert_greedy(dense, good)


def test_a_nan_ends_one_request_and_is_not_kept(shard, capacity, router, dense):
    start = text(11, 20)
    _, earlier = Router(shard, capacity, BUDGET).run(sized(12, 5, 9), request(start, 1))
    good, bad = router.run(sized(12, 5, 9), request(start + POISON, 9))
    assert bad.request.blocks[0] == earlier.request.blocks[0]  # what was sound is written again
    assert (len(good.ids), len(bad.ids)) == (9, 1) and "NaN" in bad.generations[-1].tokens.texts[0]
    later = router.run(request(start, 4), sized(13, 3, 4))  # in its cached blocks, and in its freed one
    assert later[0].request.cache_len
    assert_greedy(dense, good, *later)


def test_a_router_that_restarts_finds_the_shard_warm(shard, capacity, router):
    router.submit(sized(14, 5, 9))
    router.turn()
    reply = shard.warm_up(1, BUDGET, 1, max_input_tokens=100)
    assert (reply.max_supported_total_tokens, reply.max_input_tokens) == (capacity, 100)
    with fails("INTERNAL", "a cached batch"):
        router.turn()


def test_bad_calls(shard, router):
    for name, fields, cause in [
        ("Decode", {}, "at least one entry"),
        ("Decode", {"batches": [pb.CachedBatch(id=12345)]}, "12345"),
        ("FilterBatch", {"batch_id": 12345}, "12345"),
        ("Prefill", {}, "at least one request"),
        ("Warmup", {}, "max_prefill_tokens"),
        ("Warmup", {"max_prefill_tokens": 8, "max_input_tokens": 9, "max_total_tokens": 9}, "max_input_tokens"),
    ]:
        with fails("INTERNAL", cause):
            shard.call(name, **fields)
    with fails("INTERNAL", "not a generate.v3.PrefillRequest"):
        shard.raw("Prefill", b"\xff")
    check_health(shard)


def test_before_a_warmup_and_at_the_end(model):
    with Shard(model, JAX_PLATFORMS="cpu") as shard:
        with fails("INTERNAL", "until a Warmup"):
            check_health(shard)
        with fails("INTERNAL", "the model has 2048 positions"):
            shard.warm_up(1, 8, 1, max_total_tokens=2049)
        shard.process.send_signal(signal.SIGTERM)
        assert shard.process.wait() == 0 and not shard.socket.exists()


def test_the_socket_does_not_exist_before_it_answers(monkeypatch):
    bound, bind = [], socket.socket.bind
    monkeypatch.setattr(socket.socket, "bind", lambda self, path: (bind(self, path), bound.append(path)))
    monkeypatch.setitem(sys.modules, "torch", sys.modules.get("torch"))  # undoes the shard's ban on it
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(CheckpointError):
            serve_shard(EngineOptions(model=folder), ServerOptions(shard_uds_path=f"{folder}/shard"))
        assert bound and f"{folder}/shard-0" not in bound and not os.listdir(folder)


def test_a_start_that_cannot_work_is_refused(shard, tmp_path):
    (tmp_path / "file-0").write_text("kept")
    running = str(shard.socket).removesuffix("-0")
    for engine, server, cause in [
        ({}, {"shard_uds_path": running}, "another process listens"),
        ({}, {"shard_uds_path": f"{tmp_path}/missing/shard"}, "--shard-uds-path cannot be used"),
        ({}, {"shard_uds_path": f"{tmp_path}/file"}, "--shard-uds-path cannot be used"),
        ({}, {"shard_uds_path": running, "api_key": ["key"]}, "--api-key cannot be used"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            {"shard_uds_path": running},
            "--speculative-config",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            serve_shard(EngineOptions(model="unread", **engine), ServerOptions(**server))
    assert (tmp_path / "file-0").read_text() == "kept"
    shard.call("Health")
