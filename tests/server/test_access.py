"""One server behind a key, TLS and a list of origins, with its log in JSON."""

import json
import ssl
import urllib.request

import grpc
import openai
import pytest
import tritonclient.grpc as triton
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import tls
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import write_tokenizer
from tests.server.fake_engine import FAIL
from tests.server.harness import PATIENCE, Server, ask, eventually, fails, tokens

KEY, OTHER_KEY, SITE = "open-sesame", "second", "https://a.test"
BEARER = {"Authorization": f"Bearer {KEY}"}
METADATA = [("authorization", f"Bearer {KEY}")]
PROBES = ["/", "/health", "/ping", "/metrics", "/v2/health/live", "/v2/health/ready", "/v2/models/ensemble/ready"]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority")
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    for name in ("server", "server.key"):  # as a Windows editor saves them
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    return folder


def secure(server, pems, *identity):
    """Gives the harness's HTTP and gRPC clients the authority, and perhaps a certificate of their own."""
    server.tls = ssl.create_default_context(cafile=pems / "authority")
    if identity:
        server.tls.load_cert_chain(pems / identity[1], pems / identity[0])
    credentials = grpc.ssl_channel_credentials(*((pems / name).read_bytes() for name in ("authority", *identity)))
    channel = grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)])
    server.channel = server.resources.enter_context(channel)
    server.stub = InferenceStub(channel)
    return server


def certified(pems):
    return f"--ssl-certfile={pems / 'server'}", f"--ssl-keyfile={pems / 'server.key'}"


@pytest.fixture(scope="module")
def server(tmp_path_factory, pems):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))
    (folder / "other.jinja").write_text("{{ messages[0].content }} of\r\n", "utf-8-sig", newline="")
    flags = [*certified(pems), "--api-key", KEY, OTHER_KEY, "--allowed-origins", json.dumps([SITE]), "--root-path=/llm"]
    flags += ["--served-model-name", "a", "b", "--log-stats-interval=0.05", f"--chat-template={folder / 'other.jinja'}"]
    flags += ["--max-logprobs=2", "--payload-limit=10000"]
    with Server(folder, *flags, variables={"JSON_OUTPUT": "true"}) as server:
        yield secure(server.ready(), pems)


def test_every_route_but_the_probes_needs_the_key(server):
    models = "/v2/models/ensemble"
    reads = ["/v1/models", "/version", "/info", "/v2", models, f"{models}/config", f"{models}/stats", "/llm/info"]
    writes = ["/", "/generate", "/generate_stream", "/tokenize", "/detokenize", "/invocations", "/v1/completions"]
    writes += ["/v1/chat/completions", f"{models}/infer", f"{models}/generate", "/v2/repository/index"]
    for path, body in [*((path, None) for path in reads), *((path, {}) for path in writes)]:
        for wrong in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer \xff"):
            reply = server.http(path, body, headers={"Authorization": wrong})
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer"), path
        assert server.http(path, body, headers={"Authorization": f"bearer {OTHER_KEY}"}).status not in (401, 404), path
    assert [server.http(path).status for path in PROBES] == [200] * len(PROBES)


def test_the_metrics_port_is_plain_and_has_no_api(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert (
        b'vllm:num_requests_running{engine="0",model_name="a"} 0' in opener.open(f"{server.metrics_url}/metrics").read()
    )
    with pytest.raises(urllib.error.HTTPError, match="404"):
        opener.open(urllib.request.Request(f"{server.metrics_url}/v1/models", headers=BEARER))


def test_openais_client_brings_the_key_and_gets_the_names_and_the_template(server):
    def client(key):
        http_client = openai.DefaultHttpxClient(verify=server.tls, trust_env=False)
        return openai.OpenAI(base_url=f"{server.url}/llm/v1", api_key=key, http_client=http_client)

    assert [model.id for model in client(KEY).models.list()] == ["a", "b"]
    messages = [{"role": "user", "content": "the time"}]
    reply = client(KEY).chat.completions.create(model="b", messages=messages, stop=" of", max_tokens=20)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("the time", "stop")
    with pytest.raises(openai.AuthenticationError):
        client("wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="at most 2"):
        client(KEY).completions.create(model="a", prompt="a", logprobs=3)
    for name, fields in {"top_logprobs": {"logprobs": True}, "max_completion_tokens": {}}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name} (is|must)"):
            client(KEY).chat.completions.create(
                model="a", messages=messages, **fields, **{name: 3 if fields else 2**30}
            )
    assert server.http("/v1/completions", {"prompt": "a" * 10000}, headers=BEARER).status == 413


def test_every_rpc_but_the_probes_needs_the_key(server, pems):
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
        with fails("UNAUTHENTICATED"):
            list(server.channel.unary_stream(f"/jaxserve.v1.Inference/{method.name}")(b""))
    with fails("UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(server.channel).get_services()
    assert tokens([server.stub.Generate(ask(max_tokens=2), metadata=METADATA)]) == [5, 6]
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING

    for name in ("ServerMetadata", "ModelMetadata", "ModelConfig", "ModelInfer", "ModelStatistics", "RepositoryIndex"):
        with fails("UNAUTHENTICATED"):
            server.channel.unary_unary(f"/inference.GRPCInferenceService/{name}")(b"")
    with fails("UNAUTHENTICATED"):
        list(server.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter([b""])))
    with triton.InferenceServerClient(server.address, ssl=True, root_certificates=str(pems / "authority")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ensemble")
        assert client.get_model_metadata("ensemble", headers=dict(METADATA)).name == "ensemble"


def test_neither_port_speaks_without_tls(server):
    with fails("UNAVAILABLE"):
        InferenceStub(server.connect()).Info(pb.InfoRequest(), metadata=METADATA, timeout=PATIENCE)
    with pytest.raises(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url.replace("https", "http"))


def test_only_the_allowed_sites_may_call_from_a_browser(server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-a"}
    reply = server.http("/v1/completions", method="OPTIONS", headers={"Origin": SITE, **asked})
    allowed = [reply.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
    assert (reply.status, allowed) == (200, [SITE, "POST", "authorization, x-a"])
    assert server.http("/v1/completions", method="OPTIONS", headers={"Origin": "https://b.test", **asked}).status == 400
    for origin, shown in ((SITE, SITE), ("https://b.test", None)):
        reply = server.http("/v1/completions", {"prompt": "a", "stream": True}, headers={"Origin": origin, **BEARER})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, shown)


def test_the_log_is_json_and_gives_the_load_but_no_prompt_or_key(server):
    start = len(server.log)
    for fields in ({}, {"seed": FAIL}, {"temperature": "confidential"}, {"model": "confidential"}):
        server.http("/v1/completions?confidential", {"prompt": "confidential", **fields}, headers=BEARER).read()
    server.http("/v1/completions", b'{"prompt": "confidential', headers=BEARER).read()

    def figures():
        return [line["fields"] for line in map(json.loads, server.log[start:].splitlines()) if "fields" in line]

    eventually(lambda: any(line["output_tokens_per_s"] and line["prompt_tokens_per_s"] for line in figures()))
    eventually(lambda: not any(figures()[-1].values()))
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert lines[0]["message"] == "Taken from the environment: JSON_OUTPUT" and lines[0]["level"] == "INFO"
    assert "confidential" not in server.log and KEY not in server.log


def test_clients_can_be_asked_for_certificates(tmp_path, pems):
    flags = *certified(pems), f"--ssl-ca-certs={pems / 'authority'}", "--ssl-cert-reqs=2", "--skip-tokenizer-init"
    with Server(tmp_path, *flags) as server:
        secure(server.ready(), pems)
        with pytest.raises(OSError):
            server.http("/health")
        with fails("UNAVAILABLE"):
            server.stats()
        secure(server, pems, "client.key", "client")
        assert (server.http("/health").status, server.stats().running_requests) == (200, 0)


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [("none", None, "No such file"), ("server", "client.key", "MISMATCH"), ("server", None, "must be a PEM")],
)
def test_a_bad_certificate_is_named(pems, certificate, key, cause):
    with pytest.raises(InvalidInputError, match=cause):
        tls.load(ServerOptions(ssl_certfile=str(pems / certificate), ssl_keyfile=key and str(pems / key)))
