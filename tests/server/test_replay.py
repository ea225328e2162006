"""A server keeps its history unasked, and knows each request by the id that its client saw."""

import json
import re
import signal
import zlib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxserve.cli import app
from jaxserve.replay import command
from tests.server.harness import Server, eventually


def test_a_signal_writes_a_file_that_explains_requests(tiny_server, capsys):
    start, words = len(tiny_server.log), "a planted prompt"
    reply = json.load(tiny_server.http("/v1/completions", {"model": "tiny", "prompt": words, "max_tokens": 3}))
    triton = {"id": "my call", "text_input": words, "max_tokens": 2}
    assert tiny_server.http("/v2/models/ensemble/generate", triton).status == 200
    tiny_server.process.send_signal(signal.SIGUSR1)
    path = Path(eventually(lambda: re.search(r"history is in (\S+\.replay)", tiny_server.log[start:]))[1])
    assert words.encode() not in zlib.decompress(path.read_bytes()[60:])
    for name in (reply["id"], "my call"):
        assert command.replay(path, request=name, timeline=None)
        text = capsys.readouterr().out
        assert f"Request {name!r}: a prompt of {reply['usage']['prompt_tokens']} tokens" in text and "finished" in text


@pytest.mark.slow
def test_a_server_that_keeps_no_history_says_so(tmp_path):
    with Server(tmp_path, "--skip-tokenizer-init", "--replay-steps=0") as server:
        server.ready().process.send_signal(signal.SIGUSR1)
        eventually(lambda: "SIGUSR1 writes no history: none is kept" in server.log)


def test_the_signal_does_not_end_a_process_that_has_no_scheduler(monkeypatch, caplog):
    def gateway(*_):
        assert callable(signal.getsignal(signal.SIGUSR1))  # or the next line would end the tests
        signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr("jaxserve.replicas.command.serve", gateway)
    monkeypatch.setattr("jaxserve.cli.serve.log_to_stderr", lambda **_: None)
    monkeypatch.setattr("jaxserve.cli.log_to_stderr", lambda: None)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # which the command would set
    handler = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    try:
        assert CliRunner().invoke(app, ["serve", "none", "--num-replicas=2"]).exit_code == 0
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert "this process has no scheduler" in caplog.text
