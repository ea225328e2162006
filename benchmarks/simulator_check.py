"""How well `jaxserve simulate` predicts workloads that its profile was not fitted to.

It starts a whole server once, on random weights with a made-up tokenizer, and fits a profile as `jaxserve bench fit`
does. Then it runs each workload through gRPC, as `jaxserve bench serve` does. All that it measures is kept in FOLDER,
and with --replay it fits and predicts again from that, with no GPU.

    python benchmarks/simulator_check.py FOLDER
    python benchmarks/simulator_check.py FOLDER --replay
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # measures this checkout, whether or not it is installed

from benchmarks.made_up_tokenizer import write_tokenizer  # noqa: E402
from jaxserve.bench import stats, workload  # noqa: E402
from jaxserve.bench.options import TrafficOptions  # noqa: E402
from jaxserve.config import EngineOptions  # noqa: E402
from jaxserve.server.log import log_to_stderr  # noqa: E402
from jaxserve.simulate import fit, profile, replica  # noqa: E402
from jaxserve.simulate.probes import probes  # noqa: E402
from jaxserve.simulate.timed import Recording, timed_server  # noqa: E402

# Shared prefix, prompt, output, the range of the last two, requests, requests kept open, requests a second.
WORKLOADS = {
    "48 open, 768 / 160, mixed": (0, 768, 160, 0.4, 96, 48, None),
    "30/s, 400 / 48, mixed": (0, 400, 48, 0.5, 100, None, 30),
    "192 open, 200 / 100, mixed": (0, 200, 100, 0.3, 480, 192, None),
    "3/s, 7,000 / 24, mixed": (0, 7000, 24, 0.1, 12, None, 3),
    "2 open, 300 / 80": (0, 300, 80, 0, 6, 2, None),
    "16/s, 1,400 / 150, mixed": (0, 1400, 150, 0.5, 72, None, 16),
    "45/s, 2,500 shared + 200 / 80": (2500, 200, 80, 0.5, 140, None, 45),
    "all at once, 1,200 / 40": (0, 1200, 40, 0, 80, None, None),
    "70/s, 250 / 120, very mixed": (0, 250, 120, 0.9, 240, None, 70),
    "12 open, 3,000 / 100, mixed": (0, 3000, 100, 0.5, 24, 12, None),
    "all at once, past the cache, 4,400 / 300": (0, 4400, 300, 0.1, 108, None, None),
}
FIGURES = {"tokens/s": 0.1, "ttft": 0.2, "tpot": 0.2, "e2el": 0.2}  # and the error that each may have


class Raw(msgspec.Struct):
    name: str
    recording: Recording
    rows: list[tuple[list[int], list[int]] | None]  # for each turn, where its step's rows start, and their tokens
    cpu_seconds: dict[str, float]  # of the front ends and of the clients


def held_out(name: str, limits: workload.Limits, shrink: int) -> workload.Load:
    shared, prompt, output, ratio, count, concurrency, rate = WORKLOADS[name]
    options = TrafficOptions(
        random_prefix_len=shared // shrink,
        input_len=max(prompt // shrink, 2),
        output_len=max(output // shrink, 2),
        random_range_ratio=ratio,
        num_prompts=max(count // shrink, 2),
        max_concurrency=concurrency and [max(concurrency // shrink, 1)],
        request_rate=rate and [rate],
        seed=1 + list(WORKLOADS).index(name),
    )
    return workload.loads(options, workload.random_samples(options, limits), limits)[0]


def children_cpu() -> dict[str, float]:
    seconds = {"front_end_process": 0.0, "bench.client": 0.0}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
            command = (stat.parent / "cmdline").read_text() if int(fields[1]) == os.getpid() else ""
        except OSError:  # it has ended meanwhile
            continue
        for name in (name for name in seconds if name in command):
            seconds[name] += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds


def measure(options: EngineOptions, folder: Path, shrink: int, deadline: float) -> None:
    with timed_server(options) as server:
        setup = fit.setup_of(server.engine, options)
        (folder / "setup.json").write_bytes(msgspec.json.encode(setup))
        loads = [("fit", name, load) for name, load in probes(setup.engine.limits, setup.token_buckets)]
        for number, (kind, name, load) in enumerate([*loads, *(("held", name, None) for name in WORKLOADS)]):
            if (began := time.monotonic()) > deadline:
                print(f"No time is left for {name}", file=sys.stderr)
                continue
            before, recording = children_cpu(), server.record(load or held_out(name, setup.engine.limits, shrink))
            cpu = {process: seconds - before[process] for process, seconds in children_cpu().items()}
            rows = [plan and (plan.starts.tolist(), plan.counts.tolist()) for _, plan, _ in server.steps]
            packed = gzip.compress(msgspec.msgpack.encode(Raw(name, recording, rows, cpu)), 1)
            (folder / f"{kind}_{number:02}.msgpack.gz").write_bytes(packed)
            print(f"{name}: {len(rows)} steps, {time.monotonic() - began:.1f} s", file=sys.stderr, flush=True)
        print(f"compiles since ready: {server.engine.stats().compiles_since_ready}", file=sys.stderr)


def read(folder: Path, kind: str) -> list[Raw]:
    paths = sorted(folder.glob(f"{kind}_*.msgpack.gz"))
    return [msgspec.msgpack.decode(gzip.decompress(path.read_bytes()), type=Raw) for path in paths]


def figures(run: Any) -> list[float]:
    return [run.output_throughput, run.ttft_ms.p50, run.tpot_ms.p50, run.e2el_ms.p50]


def compare(folder: Path, shrink: int) -> bool:
    setup = msgspec.json.decode((folder / "setup.json").read_bytes(), type=fit.Setup)
    fitted, good = fit.fit(setup, [raw.recording for raw in read(folder, "fit")[1:]]), True
    profile.write(fitted, folder / "profile.json")
    print(f"{fitted.engine.model} on {fitted.engine.device}. Predicted / measured; latencies are medians, in ms\n")
    print("| Workload | Output tokens/s | TTFT | Per token | Whole request |\n|---|---|---|---|---|")
    front_ends = []
    for raw in read(folder, "held"):
        predicted, cells = replica.run(fitted, held_out(raw.name, fitted.engine.limits, shrink), {}), []
        measured = stats.summarise(raw.recording.traces, {})
        for ours, real, most in zip(figures(predicted), figures(measured), FIGURES.values(), strict=True):
            error, digits = ours / real - 1, 0 if real >= 100 else 1
            good &= abs(error) <= most
            cells.append(f"{ours:,.{digits}f} / {real:,.{digits}f} ({error:+.0%}{', missed' * (abs(error) > most)})")
        counts = predicted.preemptions, raw.recording.preemptions
        print("|", raw.name + "; {} / {} preemptions".format(*counts) * any(counts), "|", " | ".join(cells), "|")
        front_ends.append(f"{raw.cpu_seconds['front_end_process'] * 1e3 / measured.output_tokens:.2f}")
    print("\nThe front ends' CPU time for each output token, in ms, by row:", ", ".join(front_ends))
    return good


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the measurements and the profile are kept")
    parser.add_argument("--replay", action="store_true", help="measure nothing")
    parser.add_argument("--model", type=Path, default=Path("benchmarks/shapes/8b"), help="a folder with a config.json")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    parser.add_argument("--shrink", type=int, default=1, help="divides the workloads' lengths and counts")
    parser.add_argument("--seconds", type=float, default=3600, help="after which no further load is begun")
    args = parser.parse_args()
    if not args.replay:
        if any(args.folder.glob("*.msgpack.gz")):
            parser.error(f"{args.folder} has measurements already")
        args.folder.mkdir(parents=True, exist_ok=True)
        log_to_stderr()
        sys.modules["torch"] = None  # as in a server
        with tempfile.TemporaryDirectory() as tokenizer:
            write_tokenizer(tokenizer, args.model)
            options = EngineOptions(model=str(args.model), load_format="dummy", tokenizer=tokenizer, **args.options)
            if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
                os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(options.gpu_memory_utilization))
            measure(options, args.folder, args.shrink, began + args.seconds)
    if not compare(args.folder, args.shrink):
        sys.exit("error: a prediction missed its goal")


if __name__ == "__main__":
    main()
