"""Other servers' command lines and variables, as far as the options that the server would start with."""

import json
import os
import re

import pytest
import yaml
from typer.testing import CliRunner

from jaxserve import cli
from jaxserve.config import flag
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net.options import DEFAULT_PORTS
from jaxserve.server import foreign_flags, supervisor
from tests.server.harness import ROOT

NO_VARIABLES = dict.fromkeys([*foreign_flags.VARIABLES, "XLA_CLIENT_MEM_FRACTION"])


@pytest.fixture
def serve(monkeypatch):
    def run(line, *words, **variables):
        started = []
        monkeypatch.setattr(supervisor, "serve", lambda *options: started.append(vars(options[0]) | vars(options[1])))
        for module in (cli, cli.serve):
            monkeypatch.setattr(module, "log_to_stderr", lambda **_: None)
        words = ["serve", *line.split(), *map(str, words)]
        done = CliRunner().invoke(cli.app, words, env=NO_VARIABLES | variables, catch_exceptions=False)
        return started[0] if started else done

    return run


def has(options, **wanted):
    assert {name: options[name] for name in wanted} == wanted


def test_the_processes_of_a_server_inherit_a_trace_cache_of_one(serve, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    serve("m")
    assert os.environ["XLA_FLAGS"] == "--xla_cmd_buffer_trace_cache_size=1"


def test_a_command_line_of_vllm(serve):
    options = serve(
        "m --served-model-name a b --api-key k1 k2 --max_model_len 8K --max-num-batched-tokens=1.5k -tp 1 -q fp8 "
        "--enable-chunked-prefill --no-enable-prefix-caching --block-size 32 --num-gpu-blocks-override 10 "
        '--allowed-origins ["https://a.test","https://b.test"] --max-logprobs 5 --disable-log-requests'
    )
    has(options, model="m", served_model_name=["a", "b"], api_key=["k1", "k2"], quantization="fp8", max_logprobs=5)
    has(options, max_model_len=8192, max_num_batched_tokens=1500, enable_prefix_caching=False, kv_cache_tokens=320)
    has(options, allowed_origins=["https://a.test", "https://b.test"])
    has(serve("--served-model-name a b --model m --max-model-len -1"), model="m", max_model_len=None)
    has(serve("--api-key k m"), model="m", api_key=["k"])
    has(serve("m --swap-space 1.5"), kv_cache_host_memory_bytes=3 * 2**29)


def test_adapters_are_named_as_each_server_names_them(serve, tmp_path):
    wanted = {"lora_modules": {"a": "x/y", "b": "/z"}, "enable_lora": True}
    has(serve('m --enable-lora --lora-modules a=x/y {"name":"b","path":"/z"} --max-loras 2'), **wanted, max_loras=2)
    has(serve("m --lora-adapters a=x/y,b=/z"), **wanted)
    has(serve("m", LORA_ADAPTERS="x/y@main, b=/z"), lora_modules={"x/y": "x/y", "b": "/z"})
    has(serve("m --lora-modules a=x/y b=/z", LORA_ADAPTERS="c"), **wanted)
    for text in ("lora-modules: [a=x/y, {name: b, path: /z}]", "lora_modules: {a: x/y, b: /z}"):
        (tmp_path / "c.yaml").write_text(text)
        has(serve("m --config", tmp_path / "c.yaml"), **wanted)


def test_the_limit_of_images_is_taken_in_each_of_vllms_forms(serve, tmp_path):
    (tmp_path / "c.yaml").write_text("limit-mm-per-prompt:\n  image: 3\n  video: 0")
    forms = (' {"image":3}', ' {"image":{"count":3},"audio":0}', " image=3,video=0", ".image 3", ".image=3")
    for line in (*(f"--limit-mm-per-prompt{form}" for form in forms), f"--config {tmp_path}/c.yaml"):
        has(serve(f"m {line} --limit-mm-per-prompt.video 0"), max_num_images=3)
    has(serve('m --limit-mm-per-prompt {"audio":1} --quantize awq'), max_num_images=None, quantization="awq")


TGI = {
    "model-id": "m",
    "hostname": "0.0.0.0",
    "port": "80",
    "quantize": "eetq",
    "kv-cache-dtype": "fp8_e4m3fn",
    "speculate": "3",
    "max-total-tokens": "2048",
    "max-batch-prefill-tokens": "512",
    "max-batch-total-tokens": "8192",
    "max-batch-size": "7",
    "max-concurrent-requests": "128",
    "cuda-memory-fraction": "0.5",
    "payload-limit": "2000000",
    "cors-allow-origin": "https://a.test",
    "graceful-termination-timeout": "90",
    "api-key": "k",
    "num-shard": "1",
    "sharded": "false",
}


def test_tgi_flags_and_their_variables_mean_the_same(serve):
    options = serve(" ".join(f"--{name} {value}" for name, value in TGI.items()), "--json-output")
    variables = {name.upper().replace("-", "_"): value for name, value in TGI.items()}
    assert serve("", **variables, JSON_OUTPUT="true", TRUST_REMOTE_CODE="false", NGROK="false") == options
    has(options, model="m", host="0.0.0.0", port=80, quantization="int8", kv_cache_dtype="fp8_e4m3", api_key=["k"])
    has(options, max_model_len=2048, max_num_batched_tokens=512, kv_cache_tokens=8192, max_num_seqs=7, json_output=True)
    has(
        options, gpu_memory_utilization=0.45, max_request_bytes=2_000_000, drain_timeout=90, max_concurrent_requests=128
    )
    assert (options["speculative_config"].method, options["speculative_config"].num_speculative_tokens) == ("ngram", 3)


def test_variables_of_shells_and_kubernetes_are_not_taken_for_tgis(serve):
    others = {"HOSTNAME": "pod-7", "PROMETHEUS_PORT": "tcp://192.0.2.1:9090", "API_KEY": "", "MASTER_PORT": "1"}
    assert serve("m", **others) == serve("m")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_flags_win_over_the_file_and_the_file_over_variables(serve, tmp_path, encoding, newline):
    lines = ["model: m", "port: 1", "max_num_seqs: 2", "served-model-name: [a, é]", "enable-prefix-caching: false"]
    lines += ["enforce-eager: false", "speculative-config:", "  method: ngram", "  num_speculative_tokens: 2"]
    (tmp_path / "c.yaml").write_text("\n".join(lines), encoding, newline=newline)
    options = serve("--port 5 --api-key k --config", tmp_path / "c.yaml", PORT="9", MAX_BATCH_SIZE="9", API_KEY="old")
    has(options, model="m", port=5, max_num_seqs=2, served_model_name=["a", "é"], enable_prefix_caching=False)
    has(options, api_key=["k"])
    assert options["speculative_config"].num_speculative_tokens == 2


@pytest.mark.parametrize(
    ("text", "named"),
    [("a: [", "not valid YAML"), ("- a", "must map"), ("a: &x 1\nb: *x", "aliases"), ("prot: 1", "'prot' in")],
)
def test_a_bad_file_is_named(serve, tmp_path, text, named):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InvalidInputError, match=named):
        serve("m --config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--data-parallel-size 2", "--data-parallel-size 2 is not supported: .* --num-replicas runs several"),
        ("--sharded true", "--num-shard above 1"),
        ("--sharded false --num-shard 2", "--num-shard above 1"),
        ("--headless", "--node-rank above 0"),
        ("--nnodes 2 -tp 3", "2 hosts cannot share equally"),
        ("--nnodes 2 -tp 2 --node-rank 2", "node_rank"),
        ("--nnodes 2 -tp 2 --kv-cache-host-memory-bytes 9999", "cannot be used with --nnodes"),
        ("--master-port 5", "--master-port needs --nnodes"),
        ("--enforce-eager", "--enforce-eager is not supported: .*--compile-cache-dir"),
        ("--no-enable-chunked-prefill", "--max-num-batched-tokens"),
        ("--fully-sharded-loras", "--lora-modules"),
        ("--lora-modules a", "NAME=PATH"),
        ("--lora-adapters a/b@v2", "--lora-adapters names the revision 'v2'"),
        ("--limit-mm-per-prompt image=2,video=1", "no video"),
        ('--limit-mm-per-prompt {"image":{"count":1,"width":9}}', "a count of images"),
        ("--limit-mm-per-prompt 4", "a count of images"),
        ("--mm-processor-kwargs {}", "--max-num-images"),
        ("--enable-prompt-embeds", "--max-prompt-embedding-table-size"),
        ("--cpu-offload-gb 4", "--gpu-weights-percent"),
        ("--allowed-local-media-path no-such-folder", "must be a folder"),
        ("--use-v2-block-manager", "--max-num-batched-tokens"),
        ("--quant-llm-fp-bits 6", "--quantization"),
        ("--seed 0", "each request a seed"),
        ("--kv-offloading-size 4", "--kv-cache-host-memory-bytes"),
        ("--swap-space nan", "--swap-space must be a finite number"),
        ("--waiting-served-ratio 1.2", "--max-num-batched-tokens"),
        ("--otlp-endpoint x", "/metrics"),
        ("--quantize bitsandbytes", "int4_g128"),
        ("--speculate many", "--speculate must be an integer"),
        ("--max-logprobs 21", "from 0 to 20"),
        ("--allowed-origins []", "JSON list"),
        ("--api-key= ", "not empty"),
        ("--api-key --port 1", "needs a value"),
        ("--ssl-keyfile k", "need ssl_certfile"),
        ("--ssl-certfile c --ssl-ca-certs a", "ssl_cert_reqs 2"),
    ],
)
def test_what_cannot_be_done_is_refused_with_advice(serve, line, advice):
    with pytest.raises(InvalidInputError, match=advice):
        serve(f"m {line}")


def test_every_variable_of_tgi_is_taken_or_refused_with_advice(serve):
    own = set(serve("--help").output.split())
    for name in foreign_flags.VARIABLES.values():
        converted = name in ("speculate", "cuda-memory-fraction", "disable-custom-kernels", "model-id", "sharded")
        taken = converted or name in foreign_flags.ALWAYS_ON or f"--{foreign_flags.RENAMED.get(name, name)}" in own
        assert taken or foreign_flags.advice(name), name
    with pytest.raises(InvalidInputError, match="the variable ROPE_FACTOR is not supported"):
        serve("m", ROPE_FACTOR="4")


def test_each_servers_way_to_ask_for_several_cards(serve):
    options = serve("m --tensor-parallel-size 2 --gpu-device-ids 3,1")
    has(options, tensor_parallel_size=2, gpu_device_ids=(1, 3))
    assert serve("m -tp 2 --device-ids 1,3 --distributed-executor-backend mp") == options
    assert serve("m --gpu-device-ids 1,3", NUM_SHARD="2", SHARDED="true") == options


def test_an_unknown_flag_is_a_usage_error(serve):
    done = serve("m --prot 1")
    assert done.exit_code == 2 and "--prot" in done.output


def test_the_deployment_examples_use_the_servers_flags_ports_and_probes(serve, echo_server):
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    _, _, *entry = json.loads(re.search("ENTRYPOINT (.*)", dockerfile)[1])
    pod = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    options = serve("", *entry, *container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert list(ports.values()) == [options[name] or port for name, port in DEFAULT_PORTS.items()]
    assert options["compile_cache_dir"].startswith(container["volumeMounts"][0]["mountPath"] + "/")
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] >= pause + options["drain_timeout"] + 10
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert echo_server.http(container[probe]["httpGet"]["path"]).status == 200


def test_every_flag_of_the_server_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert not {flag(name) for name in vars(ServerOptions())} - set(re.findall(r"--[a-z-]+", manual))
