import logging
import threading
import time

import jax
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.engine.start import start
from jaxserve.kernels import dispatch
from jaxserve.models import loading
from jaxserve.models.loading import Unread
from jaxserve.runner import memory, programs
from jaxserve.runner.batch import Layout
from jaxserve.runner.memory import GIB, spare_bytes
from jaxserve.runner.programs import Program
from jaxserve.runner.step import Runner
from tests.checkpoints import write_tiny_llama
from tests.kernels.test_assembling import on_an_h100
from tests.references import load_reference
from tests.test_docs import ROOT

CARD, MIB = 80 * GIB, 2**20
CASE = load_reference("tiny")["cases"][0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize(
    ("fraction", "utilization", "callers", "spare"),
    [
        ("0.9", 0.9, 0, 72 - 16),  # as the commands set it
        (None, 0.9, 0, 60 - 16),  # JAX's own default is the limit
        (None, 0.5, 0, 40 - 16),
        (None, 0.5, 10, 40 - 16),  # the caller's arrays are not part of the engine's share
        (None, 0.5, 30, 30 - 16),  # but they are part of JAX's
    ],
)
def test_the_share_is_of_the_card_and_within_what_jax_has(monkeypatch, fraction, utilization, callers, spare):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction or "")
    stats = {"bytes_limit": int(CARD * float(fraction or 0.75)), "bytes_in_use": (callers + 16) * GIB}
    assert spare_bytes(stats, utilization, callers * GIB) == pytest.approx(spare * GIB)


def test_a_length_that_cannot_fit_is_refused_with_the_one_that_would(tiny):
    with pytest.raises(ValueError, match="lower max_model_len to 64"):
        LLM(tiny, kv_cache_tokens=64, max_model_len=65)
    with pytest.raises(ValueError, match="max_model_len is 513, but the model has 512"):
        LLM(tiny, max_model_len=513)


def test_a_length_that_was_not_given_is_lowered_aloud(tiny, caplog):
    with caplog.at_level(logging.INFO, "jaxserve"), LLM(tiny, kv_cache_tokens=64) as llm:
        assert "max_model_len is lowered from the model's 512 to the 64" in caplog.text
        assert " attention, a cache of 64 tokens" in caplog.text
        (result,) = llm.generate([5] * 60, SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 4


def test_a_cache_past_the_machine_is_refused(tiny):
    with pytest.raises(ValueError, match=r"kv_cache_tokens of 2000000000 needs .* tokens would fit"):
        LLM(tiny, kv_cache_tokens=2_000_000_000)


class Card:
    """Stands in for a GPU's allocator: 12 MiB more than the slack, of which the weights take `weights`."""

    def __init__(self, monkeypatch, *, weights=0, guess=None):
        self.used, load = 0, Unread.load

        def loaded(unread):
            self.used = weights
            return load(unread)

        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "1")
        monkeypatch.setattr(Unread, "load", loaded)
        monkeypatch.setattr(memory, "on_gpu", lambda: True)
        monkeypatch.setattr(memory, "ROUNDING_BYTES", 0)
        monkeypatch.setattr(
            memory, "device_stats", lambda: {"bytes_limit": GIB // 2 + 12 * MIB, "bytes_in_use": self.used}
        )
        if guess is not None:
            monkeypatch.setattr(memory, "guess_step_bytes", lambda *_, **__: guess)


SMALL = {"gpu_memory_utilization": 1, "max_num_seqs": 2, "max_num_batched_tokens": 2, "dtype": "float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "least", "most", "again"),
    [({"guess": 2 * MIB}, 5, 6, False), ({"weights": 10 * MIB}, 0.2, 2, True), ({"guess": GIB}, 6, 8, False)],
)
def test_a_guess_of_the_memory_is_confirmed_or_corrected(tiny, monkeypatch, caplog, card, least, most, again):
    Card(monkeypatch, **card)
    with caplog.at_level(logging.INFO, "jaxserve"), LLM(tiny, **SMALL) as llm:
        assert least * MIB < memory.size_of(llm._engine._runner.forward.cache) < most * MIB
        assert ("compiled again for a smaller cache" in caplog.text) == again
        (result,) = llm.generate(CASE["prompt_token_ids"], SamplingParams(temperature=0, max_tokens=32))
    assert result.outputs[0].token_ids == CASE["token_ids"]


def test_a_step_that_grows_when_it_is_compiled_again_still_fits(tiny, monkeypatch):
    Card(monkeypatch, guess=MIB)
    plans = iter([6 * MIB])
    monkeypatch.setattr(Runner, "compile", lambda *_, **__: [next(plans, 9 * MIB)])
    monkeypatch.setattr(Runner, "rehearse", lambda *_, **__: None)
    monkeypatch.setattr(memory, "planned_bytes", max)
    runner, _ = start(EngineOptions(model=str(tiny), **SMALL), None)
    assert 2 * MIB < memory.size_of(runner.forward.cache) <= (12 - 9) * MIB


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.parametrize("kind", [None, "fp8", "fp8_a16", "fp8_g128", "int8", "int8_g128", "int4", "int4_g128"])
def test_an_8b_step_on_an_h100_takes_less_than_the_guess(monkeypatch, kind):
    """So its weights are widened one matrix at a time. It needs no card."""
    monkeypatch.setattr(dispatch, "_generation", lambda: 9)
    monkeypatch.setattr(loading, "choose_quantization", lambda *_: kind)
    monkeypatch.setattr(memory, "_free_bytes", lambda: CARD)
    options = {"dtype": "bfloat16", "max_num_seqs": 256, "max_num_batched_tokens": 2048, "kv_cache_tokens": 4096}
    outline = Outline(EngineOptions(model=ROOT / "benchmarks/shapes/8b", load_format="dummy", **options), None)
    runner, model = outline.runner, outline._model
    step = next(runner.forward.calls([Layout(2048, 256)], runner._sampler.last))
    compiled = step.program.trace(step.variant, *on_an_h100(step.args)).lower().compile(programs._GPU_OPTIONS)
    assert (model.quantization, runner.forward.cache.implementation) == (kind, "hopper")
    assert memory.planned_bytes([compiled]) < memory.guess_step_bytes(model.config, max_rows=256, max_tokens=2048)


def test_weights_that_leave_no_room_are_refused_before_they_load(tiny, monkeypatch):
    card = Card(monkeypatch, weights=1)
    with pytest.raises(ValueError, match="no memory is left for the cache"):
        LLM(tiny, **SMALL | {"gpu_memory_utilization": 0.5})
    assert not card.used


def test_an_explicit_cache_leaves_room_for_a_step(tiny, monkeypatch):
    Card(monkeypatch, guess=8 * MIB)
    with pytest.raises(ValueError, match="tokens would fit"):
        LLM(tiny, **SMALL, kv_cache_tokens=2048)  # 4 MiB, of the 12 that the weights and the step have not left


def test_a_start_that_fails_compiles_no_more(tiny, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Unread, "load", interrupted)
    built = Program.built
    with pytest.raises(KeyboardInterrupt):
        start(EngineOptions(model=str(tiny)), None, warm=True)
    while any(thread.name.startswith("jaxserve-compile") for thread in threading.enumerate()):
        time.sleep(0.05)
    assert Program.built - built <= 1


@pytest.mark.gpu
def test_the_cache_takes_the_rest_of_the_share(tiny):
    device = jax.devices()[0]
    before = device.memory_stats()["bytes_in_use"]
    share = 0.03 * device.memory_stats()["bytes_limit"] / memory.jax_share()
    with LLM(tiny, gpu_memory_utilization=0.03, max_num_seqs=8, max_num_batched_tokens=64):
        assert share - GIB < device.memory_stats()["bytes_in_use"] - before < share
    with pytest.raises(ValueError, match="no memory is left for the cache"):
        LLM(tiny, gpu_memory_utilization=0.001, max_num_seqs=8, max_num_batched_tokens=64)
