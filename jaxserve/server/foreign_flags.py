"""What each flag of vLLM, Aphrodite, TGI's launcher and Triton means here, if jaxserve has none of its name."""

from fnmatch import fnmatchcase

MODEL = "model"  # stands for the command's argument

RENAMED = {
    # vLLM and Aphrodite
    "-q": "quantization",
    "api-keys": "api-key",
    "-tp": "tensor-parallel-size",
    "-n": "nnodes",
    "-r": "node-rank",
    "device-ids": "gpu-device-ids",
    "shutdown-timeout": "drain-timeout",
    # TGI
    "model-id": MODEL,
    "hostname": "host",
    "num-shard": "tensor-parallel-size",
    "-p": "port",
    "prometheus-port": "metrics-port",
    "graceful-termination-timeout": "drain-timeout",
    "-g": "drain-timeout",
    "quantize": "quantization",
    "lora-adapters": "lora-modules",
    "max-input-length": "max-input-tokens",
    "max-total-tokens": "max-model-len",
    "max-batch-prefill-tokens": "max-num-batched-tokens",
    "max-batch-total-tokens": "kv-cache-tokens",
    "max-batch-size": "max-num-seqs",
    "payload-limit": "max-request-bytes",
    "cors-allow-origin": "allowed-origins",
    "validation-workers": "api-server-count",
    "huggingface-hub-cache": "download-dir",
    "weights-cache-override": "download-dir",
    # Triton
    "http-port": "port",
    "model-store": "model-repository",
    "exit-timeout-secs": "drain-timeout",
}

RESPELT = {("quantization", "eetq"): "int8", ("kv-cache-dtype", "fp8_e4m3fn"): "fp8_e4m3"}

# These ask for what jaxserve always does: switches, and the values of other flags.
ALWAYS_ON = (
    *("enable-chunked-prefill", "async-scheduling", "no-enforce-eager", "no-trust-remote-code", "disable-fastapi-docs"),
    *("disable-log-requests", "no-enable-log-requests", "disable-uvicorn-access-log", "enable-prefill-logprobs"),
    *("no-enable-lora", "disable-custom-all-reduce"),
)
ALWAYS_SO = {
    **dict.fromkeys(("pipeline-parallel-size", "data-parallel-size", "-pp", "-dp"), ("1",)),
    "distributed-executor-backend": ("mp",),
    "cpu-offload-gb": ("0",),
    **dict.fromkeys(("runner", "task"), ("auto", "generate")),
    **dict.fromkeys(("tokenizer-mode", "chat-template-content-format", "guided-decoding-backend"), ("auto",)),
    "lora-dtype": ("auto",),
    "scheduling-policy": ("fcfs", "priority"),
    "usage-stats": ("off",),
}

# TGI reads each flag of its launcher from a variable too: --max-batch-size from MAX_BATCH_SIZE. Left out are
# MASTER_ADDR, MASTER_PORT, NGROK_AUTHTOKEN and HUGGINGFACE_HUB_CACHE, which are set for other programs.
_OF_THE_SHARD = """
    model-id revision sharded num-shard quantize speculate dtype kv-cache-dtype trust-remote-code cuda-graphs
    shard-uds-path weights-cache-override disable-custom-kernels cuda-memory-fraction rope-scaling rope-factor
    json-output watermark-gamma watermark-delta lora-adapters
"""
_OF_THE_ROUTER = """
    validation-workers max-concurrent-requests max-best-of max-stop-sequences max-top-n-tokens max-input-tokens
    max-input-length max-total-tokens waiting-served-ratio max-batch-prefill-tokens max-batch-total-tokens
    max-waiting-tokens max-batch-size hostname port prometheus-port otlp-endpoint otlp-service-name cors-allow-origin
    api-key ngrok ngrok-edge tokenizer-config-path disable-grammar-support max-client-batch-size usage-stats
    payload-limit enable-prefill-logprobs graceful-termination-timeout
"""
SHARD_VARIABLES, _ROUTER_VARIABLES = (
    {name.upper().replace("-", "_"): name for name in names.split()} for names in (_OF_THE_SHARD, _OF_THE_ROUTER)
)
VARIABLES = {"VLLM_API_KEY": "api-key", "APHRODITE_API_KEY": "api-key", **SHARD_VARIABLES, **_ROUTER_VARIABLES}

# Each piece of advice, with the patterns of its flags. The first match counts.
_ADVICE = {
    "--tensor-parallel-size and --nnodes spread one replica, and --num-replicas runs several": (
        "*-parallel* *-use-ray -pp -dp* -dcp -pcp distributed-* ray-* "
        "*all-reduce worker-* *eplb* all2all-* expert-* enable-dbo dbo-* *nccl* cp-* dcp-* "
        "dp-* pp-* *-ep *-ep-* *-sp *scale-out *distributed-* headless-* ubatch-* *sharded-sampling *fault-tolerance*"
    ),
    "--lora-modules, --max-loras, --max-lora-rank, --max-cpu-loras and --allowed-lora-path set up adapters": "*lora*",
    "give --max-prompt-embedding-table-size, and send soft prompts over gRPC or to Triton's routes": (
        "*prompt-adapter* *prompt-embeds *mm-embeds"
    ),
    "give --speculative-config, with a method and num_speculative_tokens": (
        "speculative-* num-speculative-* ngram-* spec-* num-lookahead-slots *-spec-decoding typical-acceptance-*"
    ),
    "steps are always compiled, for sizes up to --max-num-batched-tokens; --compile-cache-dir shortens the start": (
        "enforce-eager *cuda-graph* *cudagraph* compilation-config* -O* -cc* optimization-level *-len-to-capture"
    ),
    "set rope_scaling and the rest in the config.json of a copy of the model": (
        "rope-* hf-overrides* hf-config-path config-format model-impl disable-sliding-window"
    ),
    "prompts are always computed in chunks beside running requests; --max-num-batched-tokens sets their size": (
        "*chunked-* waiting-served-ratio max-waiting-tokens *partial-prefills long-prefill-* *scheduler-* "
        "*async-scheduling* stream-interval preemption-mode prefill-* *-scheduled-tokens cache-aware-* "
        "multi-step-* *async-output-proc *-block-manager single-user-mode"
    ),
    "requests run by their priority, then by arrival; see --batch-scheduler-policy": "scheduling-policy",
    "--kv-role, --kv-port and --context-peers split prefill from decode": "kv-transfer-config",
    "--kv-cache-tokens, --gpu-memory-utilization, --kv-cache-dtype and --kv-cache-host-memory-bytes size the cache": (
        "kv-* *kv-scales *kv-cache-manager *mamba* prefix-* pinned-memory-* cuda-memory-pool-* "
        "*-kv-* device-memory-* swa-*"
    ),
    "--gpu-weights-percent streams some weights from the host, and --quantization makes them smaller": (
        "*offload* *sleep-* *cumem* weight-transfer-*"
    ),
    "--attention-backend chooses the kernels": (
        "attention-* *cascade-attn override-attention-* *flashinfer* moe-* kernel-* *kernel ir-op-* linear-backend "
        "*-prefill-backend *-decode-backend *-topk-backend performance-mode"
    ),
    "give each request a seed": "seed use-fp64-gumbel",
    "give a request logit_bias or bad_words": "masked-token-ids",
    "--quantization chooses the weights' type": "*quantization* *-fp-bits",
    "--max-num-seqs, --max-queued-requests, --max-concurrent-requests and --max-request-bytes bound the load": (
        "max-num-queued-* max-num-active-* max-tokenize-*"
    ),
    "--api-server-count sets the number of processes that tokenise": "renderer-*",
    "gRPC is always served, on --grpc-port; remove it": "grpc allow-grpc",
    "a request to TGI's routes can ask for the watermark": "watermark watermark-config",
    "--tokenizer names another tokenizer, and --chat-template another template": (
        "tokenizer-* chat-template-* max-chat-* tokens-only"
    ),
    "grammars are always available, and compiled by llguidance; remove it": "guided-* structured-outputs-*",
    "--tool-call-parser and --reasoning-parser choose among the built-in parsers": (
        "tool-* *reasoning* exclude-tools-*"
    ),
    "--logits-processors names the functions that requests may use": "logits-processor*",
    "set the HF_TOKEN variable": "hf-token",
    "--load-format, --revision and --download-dir say how weights are loaded": (
        "model-loader-* safetensors-* ignore-patterns pt-load-* *tqdm* code-revision shuffle-* checkpoint-*"
    ),
    "images are prepared as the checkpoint says; --max-num-images and --max-media-bytes bound them": (
        "*-mm-* mm-* *-media-* media-* image-* encoder-* language-model-only"
    ),
    "text is generated from text, images or speech, and nothing else is served": (
        "runner task convert *pooler* video-* io-processor-* ec-* launch-kobold-api diffusion-* engram-* *replayssm* "
        "*experts *late-interaction model-class-* anthropic-* cohere-*"
    ),
    "there are no traces; scrape /metrics": (
        "otlp-* *-traces *trace-* *tracing *-metrics* metrics-* profiler-* *load-tracking *histogram-* jit-monitor-*"
    ),
    "no request is logged; --json-output, --log-stats-interval and --disable-log-stats shape the log": (
        "*log-* *-log *logging* uvicorn-*"
    ),
    "nothing is reported to anyone; remove it": "usage-stats",
    "--ssl-certfile, --ssl-keyfile, --ssl-ca-certs and --ssl-cert-reqs set up TLS; restart to renew a certificate": (
        "*ssl* grpc-server-* grpc-root-cert"
    ),
    "listen with --host and --port, and put a reverse proxy in front for the rest": (
        "uds ngrok* middleware h11-* *request-id-headers *frontend-multiprocessing http-* grpc-* allow-http sse-*"
    ),
    "ask for usage in each request's stream_options": "enable-force-include-usage",
    "--gpu-device-ids, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS choose the devices": "device",
    "start the server under numactl": "numa-*",
    "`jaxserve --version` gives the version, and the log names the card and the kernels": "env -e version -V",
    "every model of --model-repository is loaded at the start, and stays": (
        "model-control-mode load-model strict-* repository-* backend-* *auto-complete-config exit-on-error model-load-*"
    ),
    "jaxserve has nothing like it; remove it": (
        "*-config fingerprint-* *-docs *-endpoint *-arena fail-on-* return-sampling-mask admin-key"
    ),
}


def advice(name: str) -> str | None:
    """What to use in place of a flag, named without its two dashes."""
    for text, patterns in _ADVICE.items():
        if any(fnmatchcase(name.removeprefix("no-"), pattern) for pattern in patterns.split()):
            return text
    return None
