"""Who may be a peer, and what happens when one sends nonsense or falls silent."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports
from jaxserve.request import Media
from jaxserve.runner.paging import Block
from jaxserve.split import fingerprint, validation, wire
from jaxserve.split.peers import Peer, RefusedError
from jaxserve.split.service import Pull
from jaxserve.split.wire import MismatchError, Order, PeerError, Prompt
from tests.checkpoints import write_tiny_llama
from tests.server.harness import eventually
from tests.split.nodes import SECRET, Node, Relay, ids, prompt, write_secret


@pytest.fixture
def peer(nodes, monkeypatch):
    """The generation node's, whose failures do not outlast the test."""
    (peer,) = nodes[1].split._generation._peers
    monkeypatch.setattr(peer, "_failed", peer._failed)  # so that it is put back
    return peer


def like(peer, address=None, secret=None, **differences):
    return Peer(address or peer.address, None, secret or peer.secret, peer._fingerprint | differences, peer.watch, 30)


def test_both_sides_must_have_the_secret_and_it_never_travels(nodes, peer, tmp_path):
    other = wire.Secret(write_secret(tmp_path, "another secret of enough length"))
    with pytest.raises(MismatchError, match="another secret"), like(peer, secret=other).call():
        pass

    class Half:
        """As one who has overheard a knock, or as a listener that takes any."""

        def __init__(self, wrong):
            self.pick = lambda step: other if step == wrong else peer.secret

        def proof(self, step, nonce):
            return self.pick(step).proof(step, nonce)

        def proves(self, proof, step, nonce):
            return self.pick(step).proves(proof, step, nonce)

    order = Order(Prompt(prompt(60, 5), None, None, ()), [0], 1, 0)
    with nodes[0].counting(sent_pages=0):
        for step in ("context", "generation"):
            with pytest.raises(MismatchError, match="another secret"), like(peer, secret=Half(step)).call() as call:
                call.order(order)
    with Relay(nodes[0].split.address.port) as relay, like(peer, relay.address).call() as call:
        assert call.order(order) == 1
        assert b"kv_cache_dtype" in relay.seen and SECRET.encode() not in relay.seen


def test_a_secret_may_be_saved_by_any_editor(secret, tmp_path):
    (tmp_path / "saved").write_text(f" {SECRET}\n\n", "utf-8-sig", newline="\r\n")
    assert wire.Secret(tmp_path / "saved").proof("a", b"b") == wire.Secret(secret).proof("a", b"b")
    with pytest.raises(InvalidInputError, match="at least 16 characters") as caught:
        wire.Secret(write_secret(tmp_path, "hunter2"))
    assert "hunter2" not in str(caught.value)


def test_a_difference_is_named(peer):
    with pytest.raises(MismatchError, match="block_size is '4', and this server's is '8'"):  # noqa: SIM117
        with like(peer, block_size="8").call():
            pass


def test_the_checksum_sees_one_bit_and_any_exchange():
    matrix = np.random.default_rng(0).normal(size=(8, 16)).astype(ml_dtypes.bfloat16)
    flipped = matrix.copy()
    flipped.view(np.uint16)[5, 3] ^= 1
    variants = [[matrix, flipped], [flipped, matrix], [matrix, matrix], [matrix, matrix[::-1]], [matrix, -matrix]]
    sums = [fingerprint._checksum(list(map(jnp.asarray, arrays))) for arrays in [*variants, variants[0]]]
    assert len(set(sums)) == len(variants) and sums[0] == sums[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "checksum of the weights"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"max_attention_window_size": 8}, "windows"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative method"),
    ],
)
def test_a_server_does_not_start_beside_another_model_or_cache(nodes, secret, tmp_path, options, named):
    file = write_tiny_llama(tmp_path) / "model.safetensors"
    if not options:  # the same name and shapes, as a fine-tuned model has
        tensors = load_file(file)
        tensors["model.layers.1.self_attn.v_proj.weight"][3, 4] *= 2
        save_file(tensors, file)
    with pytest.raises(InvalidInputError, match=f"is refused: its {named} is"):
        Node(tmp_path, options, kv_role="generation", context_peers=[nodes[0].address], kv_secret_file=secret)


SOUND = Prompt([5] * 9, None, None, ())
TILE = Media.of(np.zeros((4, 4, 3), np.uint8), length=2, start=0)


@pytest.mark.parametrize(
    ("order", "refusal"),
    [
        (Order(Prompt([5, 512], None, None, ()), [], 1, 0), "each token id"),
        (Order(Prompt([-1], None, None, ()), [], 1, 0), "each token id"),
        (Order(Prompt([], None, None, ()), [], 1, 0), "length"),
        (Order(Prompt([5] * 160, None, None, ()), [], 1, 0), "length"),
        (Order(Prompt([5] * 9, None, "unknown", ()), [], 1, 0), "adapter"),
        (Order(Prompt([5] * 9, None, None, (TILE,)), [], 1, 0), "no images"),
        (Order(SOUND, [1, 1], 1, 0), "in order"),
        (Order(SOUND, [-1], 1, 0), "in order"),
        (Order(SOUND, [2], 1, 0), "all of the prompt's pages"),
        (Order(SOUND, [0], 0, 0), "block_pages"),
        (Order(SOUND, [0], 1, 2**40), "priority"),
        (Order("nonsense", [], 1, 0), "cannot be read"),
    ],
)
def test_a_bad_order_is_refused(nodes, peer, order, refusal):
    with nodes[0].counting(sent_pages=0), pytest.raises(RefusedError, match=refusal), peer.call() as call:
        call.order(order)


def test_a_soft_prompt_from_a_peer_is_checked(nodes):
    info = replace(nodes[0].engine.info, max_prompt_embedding_table_size=4, encoder_pages=4, hidden_size=2)

    def check(rows, start=0, **changes):
        medium = Media.of(np.array(rows, np.float32), length=len(rows), start=start, encoded=True)
        medium = Media(**{name: getattr(medium, name) for name in Media.__struct_fields__} | changes)
        return validation.request_for(Prompt([5] * 9, None, None, (medium,)), "a", 0, info)

    assert check([[1, 2]]).media
    for arguments, changes, refusal in [
        ([[[1, np.nan]]], {}, "not finite"),
        ([[[1, 2, 3]]], {}, "shape"),
        ([[[1, 2]]], {"data": b"short"}, "shape"),
        ([[[1, 2]]], {"digest": bytes(16)}, "digest"),
        ([[[1, 2]], 9], {}, "inside the prompt"),
    ]:
        with pytest.raises(InvalidInputError, match=refusal):
            check(*arguments, **changes)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_every_finite_value_passes_and_no_other(name):
    size = np.dtype(name).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(name)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values.astype(np.float32))
    validation.check_pages(values[finite], 512)
    for bad in values[~finite]:
        with pytest.raises(PeerError, match="NaN or infinite"):
            validation.check_pages(np.array([0, bad], name), 512)


def test_a_text_from_a_peer_must_be_in_the_vocabulary():
    validation.check_pages(np.array([0, 511], np.int32), 512)
    for bad in (-1, 512):
        with pytest.raises(PeerError, match="out of range"):
            validation.check_pages(np.array([0, bad], np.int32), 512)


@pytest.mark.parametrize(
    ("seed", "spoil", "cause"),
    [
        (70, lambda array: array * np.nan, "NaN or infinite"),
        (71, lambda array: np.tile(array, 2), "wrong size"),
        (72, lambda array: array[:, :-1], "wrong size"),
    ],
)
def test_bad_pages_never_reach_the_device(nodes, peer, monkeypatch, seed, spoil, cause):
    context, generation = nodes
    read = context.engine.runner.paging.read
    monkeypatch.setattr(context.engine.runner.paging, "read", lambda pages: Block((spoil(*read(pages).numpy()),)))
    monkeypatch.setattr(generation.engine.runner.paging, "write", lambda *_: pytest.fail("they were written"))
    with context.counting(), generation.counting(recomputed=1, received_pages=0):
        assert ids(generation.generate([prompt(seed)])) == ids(context.alone([prompt(seed)]))
    assert cause in peer._fault


def test_both_give_up_on_a_transfer_that_stalls(nodes, peer, monkeypatch):
    context, generation = nodes
    paging, reads = context.engine.runner.paging, context.counts.sent_pages.read()
    monkeypatch.setattr(peer, "timeout", 1)
    stalling = property(lambda self: self is not paging or context.counts.sent_pages.read() == reads)
    monkeypatch.setattr(type(paging), "room", stalling)
    with context.counting(), generation.counting(recomputed=1):
        assert ids(generation.generate([prompt(80)])) == ids(context.alone([prompt(80)]))
    assert peer._fault == "it fell silent"


@pytest.mark.parametrize(("seeds", "pages"), [((82, 82), 0), ((83, 84), 90)], ids=["its pages", "their room"])
def test_a_server_that_awaits_pages_still_computes_its_peers_prompts(nodes, peer, monkeypatch, seeds, pages):
    """Or two that are each other's peers would wait until they time out."""
    context, generation = nodes
    (mine, theirs), failed = map(prompt, seeds), peer._failed
    others = [prompt(85 + seed, 121) for seed in range(pages // 30)]  # with `mine`, they leave 13 pages
    monkeypatch.setattr(context.split._context, "_arrive", lambda pull: None)
    with ThreadPoolExecutor() as pool, generation.counting(recomputed=1 + len(others)):
        results = pool.submit(generation.generate, [mine, *others])
        eventually(lambda: len(generation.engine.state.inbound) == 1 + len(others))
        source = Prompt(theirs, None, None, ())
        pull = Pull(Order(source, [], 1, 0), validation.request_for(source, "peer:0", 0, generation.engine.info))
        generation.split._arrived(pull)
        assert pull.replies.get(timeout=60).refusal is None
        assert ids(results.result())[0] == ids(context.alone([mine]))[0]
    assert peer._failed == failed


@pytest.mark.slow
def test_a_server_is_not_its_own_peer(folder, secret):
    with ports.reserve("127.0.0.1", 0) as address:
        pass
    with pytest.raises(InvalidInputError, match="this server itself"):
        Node(folder, kv_role="both", kv_port=address.port, context_peers=[str(address)], kv_secret_file=secret)


def test_the_next_peer_is_tried(nodes, peer, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = like(peer, f"127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr(nodes[1].split._generation, "_choose", lambda *_: [dead, peer])
        with nodes[1].counting(requests=1, received_pages=25):
            nodes[1].generate([prompt(81)])
    assert "Connection refused" in dead._fault


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_role": "prefill"}, "--kv-role must be one of"),
        ({"kv_role": "context"}, "needs --kv-port"),
        ({"kv_role": "generation"}, "needs --context-peers"),
        ({"kv_port": 1}, "--kv-port needs --kv-role context or both"),
        ({"kv_role": "context", "kv_port": 1}, "--kv-secret-file must be given"),
        ({"kv_role": "both", "context_peers": ["unix:/a"], "kv_secret_file": "s"}, "HOST:PORT"),
        ({"kv_role": "both", "kv_ca_certs": "a"}, "needs --context-peers"),
        ({"kv_role": "both", "shard_uds_path": "a"}, "--shard-uds-path"),
        ({"kv_transfer_timeout": 5}, "needs --kv-role"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(InvalidInputError, match=message):
        ServerOptions(**options)
