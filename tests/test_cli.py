"""The commands, run as a user runs them. Most use an engine that repeats its prompt."""

import dataclasses
import json
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from jaxserve import SamplingParams, __version__, cli
from jaxserve.config import EngineOptions
from jaxserve.frontends.options import ServerOptions
from tests.checkpoints import write_tiny_llama
from tests.server.fake_engine import FAIL, HOLD
from tests.server.harness import COMMAND, FREE_PORTS, PATIENCE, ROOT, SMALL_ENGINE, environment


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"))


def run(*arguments, fake=True, typed=""):
    command = [*COMMAND, *map(str, arguments)]
    env = environment(fake=fake)
    return subprocess.run(command, input=typed, env=env, capture_output=True, text=True, timeout=PATIENCE)


def flags(options):
    return {"--" + field.name.replace("_", "-") for field in dataclasses.fields(options)} - {
        "--model",
        "--draft-logits",
    }


def test_version():
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"jaxserve {__version__}\n"


@pytest.mark.parametrize(
    ("command", "wanted"), [("serve", flags(EngineOptions) | flags(ServerOptions)), ("generate", flags(SamplingParams))]
)
def test_every_option_is_a_flag(command, wanted):
    assert wanted <= set(run(command, "--help").stdout.split())


@pytest.mark.slow
def test_generate_equals_transformers(model):
    case = json.loads((ROOT / "tests/references/tiny.json").read_text())["cases"][0]
    sampling = ["--temperature=0", "--max-tokens=32", "--logprobs=0", "--json", "--output-logits"]
    sampling += ["--bad-words-ids=3,4", "--bad-words=zq", "--early-stopping=false"]
    done = run("generate", model, case["prompt"], *sampling, *SMALL_ENGINE, fake=False)
    assert done.returncode == 0, done.stderr
    (output,) = json.loads(done.stdout)["outputs"]
    assert (output["text"], output["token_ids"]) == (case["text"], case["token_ids"])
    assert [row.index(max(row)) for row in output["logits"]] == case["token_ids"]
    assert output["cumulative_logprob"] == pytest.approx(sum(case["logprobs"]), abs=0.01)


def test_generate_prints_only_the_text(model):
    stops = ["--stop=never", "--stop= day", "--stop-token-ids=400", "--logit-bias=5=-1.5", "--no-skip-special-tokens"]
    done = run("generate", model, "the time of day", *stops)
    assert (done.returncode, done.stdout) == (0, "<s>the time of\n")


@pytest.mark.slow
def test_chat_keeps_the_conversation(model):
    done = run("chat", model, "--system-prompt=be", "--stop=assistant:", typed="one\n\ntwo\n")
    first = "system: be\nuser: one\n"
    assert (done.returncode, done.stdout) == (0, f"{first}\n{first}\n")  # each reply repeats up to the first reply
    done = run("chat", model, "--max-tokens=20", "--max-model-len=50", typed="one\ntwo\n")
    assert done.returncode == 1  # each line fits alone, but not after the first turn
    assert done.stderr.startswith("error: messages have")


def test_ctrl_c_stops_cleanly(model):
    command = [*COMMAND, "generate", model, "a", f"--seed={HOLD}", "--no-skip-special-tokens"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(fake=True), **pipes) as process:
        try:
            assert process.stdout.read(3) == b"<s>"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE) == (b"\n", b"")
        finally:
            process.kill()
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "a", "--temperature=nan"], "temperature"),
        (["generate", "a", "--logit-bias=5"], "--logit-bias"),
        (["generate", "a", "--logprobs=1"], "--json"),
        (["generate", "a", "--n=2"], "--n needs --json"),
        (["generate", ""], "prompt"),
        (["generate", "a"], "tokenizer.json"),
        (["chat", "--trust-remote-code"], "trust_remote_code"),
        (["serve", "--grpc-port=70000"], "grpc_port"),
        (["serve", *FREE_PORTS], "tokenizer.json"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, named):
    done = run(arguments[0], tmp_path, *arguments[1:], fake=arguments[0] != "serve")  # the fake needs no tokenizer
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert line.startswith("error: ") and named in line


@pytest.mark.parametrize("form", [[], pytest.param(["--json"], marks=pytest.mark.slow)])
def test_a_request_that_fails_gives_its_cause_and_status_1(model, form):
    done = run("generate", model, "Hello", f"--seed={FAIL}", *form)
    assert done.returncode == 1 and "NaN" in done.stderr
