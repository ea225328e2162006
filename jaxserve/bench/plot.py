"""Latency against throughput, with a point for each run. Needs the `plot` extra."""

from pathlib import Path

from matplotlib.figure import Figure

from jaxserve.bench.report import Report, load_label
from jaxserve.errors import InvalidInputError

_PANELS = {
    "ttft_ms": "Time to first token (ms)",
    "gap_ms": "Gap between tokens (ms)",
    "background_gap_ms": "Gap in the background streams (ms)",
}
_SIMULATED_PANELS = {"tpot_ms": "Time per token (ms)", "e2el_ms": "Whole request (ms)"}


def draw(report: Report) -> Figure:
    """A panel for each latency that was measured. Lines join the runs in the order of their load."""
    runs = [run for run in report.runs if run.replicas] or report.runs
    runs = sorted(runs, key=lambda run: run.max_concurrency or run.request_rate or float("inf"))
    panels = _PANELS
    if report.simulated:
        panels = {name: label for name, label in _PANELS.items() if name != "gap_ms"} | _SIMULATED_PANELS
    shown = [name for name in panels if name == "ttft_ms" or any(getattr(run, name) for run in runs)]
    figure = Figure(figsize=(1 + 5 * len(shown), 4.5), layout="constrained")
    figure.suptitle("\n".join(map(str, filter(None, [report.title, report.sizing]))), parse_math=False)
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        measured = [(run, latency) for run in runs if (latency := getattr(run, name))]
        throughputs = [run.output_throughput for run, _ in measured]
        axes.plot(throughputs, [latency.p50 for _, latency in measured], "o-", label="p50")
        axes.plot(throughputs, [latency.p99 for _, latency in measured], "s--", label="p99")
        for run, latency in measured:
            label, point = str(run.replicas or load_label(run)), (run.output_throughput, latency.p99)
            axes.annotate(label, point, xytext=(0, 7), textcoords="offset points", ha="center", size="small")
        if target := report.goodput_targets_ms.get(name.removesuffix("_ms")):
            axes.axhline(target, color="grey", linestyle=":", label="target")
        axes.update_datalim([(0, 0)], updatex=not report.sizing)
        axes.margins(0.12)
        axes.set(xlabel="Output tokens/s", ylabel=panels[name], ylim=(0, None))
        if report.sizing:
            axes.set(xlabel="Output tokens/s of each of that many replicas")
        else:
            axes.set(xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def save(report: Report, path: Path) -> None:
    try:
        draw(report).savefig(path, dpi=150)
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror}") from None
