"""Generates and serves with the `jaxserve` that is installed beside this Python, and compares with transformers."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import grpc

import jaxserve
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = Path(sys.executable).with_name("jaxserve")
CASE = json.loads((Path(__file__).parents[1] / "tests/references/smollm2.json").read_bytes())["cases"][0]
SMALL = ["--dtype=float32", "--max-num-seqs=2", "--max-num-batched-tokens=2"]  # one step size to compile

assert Path(jaxserve.__file__).is_relative_to(sys.prefix), f"imported {jaxserve.__file__}"

generate = [COMMAND, "generate", MODEL, CASE["prompt"], "--temperature=0", "--max-tokens=32", "--ignore-eos", *SMALL]
printed = subprocess.run(generate, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout
assert CASE["text"].strip() in printed, printed
if sys.argv[1:] == ["--no-server"]:
    print("It generates.")
    sys.exit()

serve = [COMMAND, "serve", MODEL, "--port=0", "--grpc-port=0", "--metrics-port=0", *SMALL]
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            sys.stderr.write(line)
            if ready := re.search(r"Ready .*HTTP on (\S+), .*gRPC on (\S+)", line):
                break
        else:
            sys.exit("the server ended before it was ready")
        params = pb.SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
        with grpc.insecure_channel(ready[2], [("grpc.enable_http_proxy", 0)]) as channel:
            request = pb.GenerateRequest(prompt=CASE["prompt"], sampling_params=params)
            reply = InferenceStub(channel).Generate(request, timeout=120)
        assert reply.outputs[0].text == CASE["text"], reply
        http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        asked = {"prompt": CASE["prompt"], "temperature": 0, "max_tokens": 32, "ignore_eos": True}
        reply = json.load(http.open(f"{ready[1]}/v1/completions", json.dumps(asked).encode(), 120))
        assert reply["choices"][0]["text"] == CASE["text"], reply
        assert b"tgi_request_success 2\n" in http.open(f"{ready[1]}/metrics").read()
    finally:
        server.terminate()
assert server.returncode == 0, server.returncode
print("It generates and serves.")
