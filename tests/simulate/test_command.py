"""`jaxserve simulate`, and its profiles' files."""

import json
import subprocess
import sys

import msgspec
import pytest

from jaxserve.errors import GenerationError, InvalidInputError
from jaxserve.simulate import profile as profiles
from jaxserve.simulate.command import adjusted, simulate
from jaxserve.simulate.options import SimulateOptions
from tests.checkpoints import write_tiny_llama
from tests.simulate.profiles import made_up

ONE_STEP_EACH = {"input_len": 64, "output_len": 1, "num_prompts": 100}  # of 30 ms


@pytest.fixture
def saved(tmp_path):
    profiles.write(made_up(tensor_parallel_size=2), tmp_path / "profile.json")
    return tmp_path / "profile.json"


def report(saved, **options):
    simulate(str(saved), SimulateOptions(output_json=saved.with_name("report.json"), **options))
    return json.loads(saved.with_name("report.json").read_bytes())


def test_a_sweep_gives_a_table_and_a_plot_without_jax(saved):
    script = "import sys; sys.modules['jax'] = None; from jaxserve.cli import main; main()"
    flags = "--input-len=64 --output-len=2 --num-prompts=10 --request-rate=1 --request-rate=inf --burstiness=inf"
    plot = saved.with_name("plot.png")
    command = [sys.executable, "-c", script, "simulate", saved, *flags.split(), f"--plot={plot}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    title, *_, slow, at_once = done.stdout.splitlines()
    assert title == "made-up in bfloat16 on card, simulated" and "all at once" in at_once
    assert slow.split()[0] == "1/s" and slow.split()[-6:] == ["30.00", "30.00", "10.00", "10.00", "40.00", "40.00"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_even_traffic_needs_just_the_replicas_that_keep_up(saved, capsys):
    sized = report(saved, total_rate=310, burstiness=float("inf"), goodput=["ttft:5000"], **ONE_STEP_EACH)
    assert sized["sizing"] == {"total_rate": 310, "attainment": 0.99, "replicas": 10, "cards": 20}
    assert "310 requests/s need 10 replicas on 20 cards, for 99% of them" in capsys.readouterr().out


@pytest.mark.parametrize(("prompts", "warned"), [(20, True), (100, False)])
def test_a_run_too_short_to_settle_is_named(saved, caplog, prompts, warned):
    """About one request is open at a time."""
    traffic = ONE_STEP_EACH | {"num_prompts": prompts}
    report(saved, total_rate=310, burstiness=float("inf"), goodput=["ttft:5000"], **traffic)
    assert ("Give at least 38, as with --num-prompts" in caplog.text) == warned


def test_one_replica_fewer_misses_the_target(saved):
    traffic = ONE_STEP_EACH | {"goodput": ["ttft:70"]}
    plot = saved.with_name("plot.svg")
    count = report(saved, total_rate=310, attainment=0.9, plot=plot, **traffic)["sizing"]["replicas"]
    runs = report(saved, request_rate=[310 / count, 310 / (count - 1)], **traffic)["runs"]
    enough, fewer = (round(run["request_goodput"] * run["duration_s"]) for run in runs)
    assert count > 11 and enough >= 90 > fewer and plot.exists()


@pytest.mark.parametrize(("target", "why"), [("ttft:29", "even one at a time"), ("ttft:30.001", r"on \d+ replicas")])
def test_a_target_out_of_reach_is_refused(saved, target, why):
    with pytest.raises(InvalidInputError, match=f"no number of replicas meets --goodput: .* {why}"):
        report(saved, total_rate=100, burstiness=0.05, goodput=[target], **ONE_STEP_EACH)


def test_refused_requests_fail_the_command(saved):
    profiles.write(made_up(max_queued_requests=2), saved)
    with pytest.raises(GenerationError, match="90 of the requests failed"):
        report(saved, **ONE_STEP_EACH)


def test_a_shared_prefix_and_texts(saved, tmp_path):
    (run,) = report(saved, random_prefix_len=32, input_len=5, output_len=1, num_prompts=3, max_concurrency=[1])["runs"]
    assert (run["input_tokens"], run["cached_tokens"]) == (3 * 37, 2 * 32)
    texts = tmp_path / "texts.jsonl"
    texts.write_text('{"prompt": "Paris is", "output_tokens": 2}\n')
    with pytest.raises(InvalidInputError, match="line 1: a text needs --tokenizer"):
        report(saved, dataset_path=texts)


@pytest.mark.slow
def test_texts_are_tokenised(saved, tmp_path):
    from tokenizers import Tokenizer

    model, texts = write_tiny_llama(tmp_path / "model"), tmp_path / "texts.jsonl"
    texts.write_text('{"prompt": "Paris is", "output_tokens": 2}\n{"prompt_token_ids": [1]}')
    (run,) = report(saved, dataset_path=texts, tokenizer=str(model))["runs"]
    assert run["input_tokens"] == 1 + len(Tokenizer.from_file(str(model / "tokenizer.json")).encode("Paris is").ids)


def test_the_engines_flags_cut_the_profile():
    options = SimulateOptions(max_num_batched_tokens=36, max_num_seqs=5, kv_cache_tokens=100)
    cut = adjusted(made_up(head={2: 1.0, 8: 7.0}), options)
    assert (cut.layers_ms, cut.head_ms) == ({8: 10, 36: 20}, {2: 1, 5: 4})
    assert cut.engine.kv_cache_tokens == cut.engine.max_model_len == 112


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seqs": 9}, "--max-num-seqs must be at most 8"),
        ({"kv_cache_tokens": 2**31 - 1}, "kv_cache_tokens"),
        ({"input_len": 1000}, "exceed max_model_len"),
        ({"total_rate": 5}, "needs a target"),
        ({"total_rate": float("nan")}, "--total-rate must be"),
        ({"total_rate": 5, "request_rate": [1]}, "cannot be given with"),
        ({"total_rate": 5, "goodput": ["ttft:9"], "num_prompts": 15, "input_len": 4}, "fill a replica twice, 16"),
        ({"attainment": 0.5}, "needs --total-rate"),
        ({"request_rate": [1e-300], "input_len": 4}, "over 30 years"),
        ({"request_rate": [5], "burstiness": 1e-320, "input_len": 4}, "over 30 years"),
        ({"tokenizer": "x"}, "needs --dataset-path"),
        ({"batch_scheduler_policy": "x"}, "--batch-scheduler-policy must be"),
    ],
)
def test_bad_options_are_refused(saved, options, message):
    with pytest.raises(InvalidInputError, match=message):
        report(saved, **options)


def test_the_profile_is_not_overwritten(saved):
    with pytest.raises(InvalidInputError, match="--output-json would overwrite the profile"):
        simulate(str(saved), SimulateOptions(output_json=saved))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_back_however_it_was_saved(saved, encoding):
    saved.write_bytes(saved.read_text().replace("\n", "\r\n").encode(encoding))
    assert profiles.read(str(saved)) == made_up(tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format_version=2, engine=1), "has format_version 2, .* reads up to 1: upgrade"),
        (lambda data: data.pop("format_version"), "not a profile .*`format_version`"),
        (lambda data: data.pop("head_ms"), "damaged.*`head_ms`"),
        (lambda data: data["layers_ms"].pop("64"), "damaged.*sizes of layers_ms"),
        (lambda data: data["layers_ms"].update({"8": 0}), "damaged.*above 0"),
        (lambda data: data["layers_ms"].update({"8": -1}), "damaged.*layers_ms"),
        (lambda data: data["costs_ms"]["device"].pop("key"), "damaged.*costs_ms"),
        (lambda data: data["costs_ms"].update(other={}), "damaged.*costs_ms"),
        (lambda data: data["engine"].update(block_size=0), "damaged.*block_size"),
        (lambda data: data["engine"].update({"\x1b[2J": 1}), r"damaged.*\\x1b"),
    ],
)
def test_a_damaged_or_newer_profile_is_refused(saved, change, message):
    data = json.loads(saved.read_bytes())
    change(data)
    saved.write_text(json.dumps(data))
    with pytest.raises(InvalidInputError, match=message):
        profiles.read(str(saved))


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\x00", b'{"a":' + b"[" * 10**5, msgspec.json.encode(made_up())[:-9]]
)
def test_other_files_are_refused(saved, content):
    saved.write_bytes(content)
    with pytest.raises(InvalidInputError, match="damaged, or is not a profile"):
        profiles.read(str(saved))


def test_a_missing_profile_names_the_shipped_ones(tmp_path):
    with pytest.raises(InvalidInputError, match="or h100-llama-8b"):
        profiles.read(str(tmp_path / "none"))
    with pytest.raises(InvalidInputError, match="cannot be read"):
        profiles.read(str(tmp_path))
