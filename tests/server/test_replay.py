"""A server keeps its history unasked, and knows each request by the id that its client saw."""

import json
import re
import signal
import zlib
from pathlib import Path

from jaxserve.replay import command
from tests.server.harness import eventually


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
