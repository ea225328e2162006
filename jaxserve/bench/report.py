"""A benchmark's report, as a table and as JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from jaxserve import __version__
from jaxserve.bench.options import BenchOptions
from jaxserve.bench.stats import Latency, Run
from jaxserve.errors import GenerationError, InvalidInputError

_BUSY_CLIENT = 0.8  # of a core
_MOST_FAILURES_SHOWN = 5


class Sizing(msgspec.Struct, kw_only=True):
    """The answer of `jaxserve simulate --total-rate`."""

    total_rate: float
    attainment: float
    replicas: int
    cards: int

    def __str__(self) -> str:
        return (
            f"{self.total_rate:,g} requests/s need {_counted(self.replicas, 'replica')} on "
            f"{_counted(self.cards, 'card')}, for {self.attainment * 100:g}% of them to meet the targets"
        )


class Report(msgspec.Struct, kw_only=True):
    format_version: int = 1  # rises when a key goes or changes its meaning, not when one is added
    jaxserve_version: str = __version__
    command: str
    engine: dict[str, Any]
    options: dict[str, Any]
    goodput_targets_ms: dict[str, float]
    runs: list[Run] = msgspec.field(default_factory=list)
    sizing: Sizing | None = None

    @property
    def simulated(self) -> bool:
        return self.command == "simulate"

    @property
    def title(self) -> str:
        engine = self.engine
        if "url" in engine:
            return printable(f"{engine['model']} at {engine['url']}")
        weights = f" with {engine['quantization']} weights" if engine.get("quantization") else ""
        kind = ", simulated" if self.simulated else ""
        return printable(f"{engine['model']} in {engine['dtype']}{weights} on {engine['device']}{kind}")


def new_report(command: str, engine: dict[str, Any], options: BenchOptions, **more_options: Any) -> Report:
    given = {name: _json_value(value) for name, value in (vars(options) | more_options).items() if value is not None}
    given.pop("api_key", None)
    return Report(command=command, engine=engine, options=given, goodput_targets_ms=options.targets())


def publish(report: Report, json_path: Path | None, plot_path: Path | None = None) -> None:
    """Prints the table, and writes the files that are asked for."""
    # Wider than any table, so that no figure is cut to fit; with no markup, so that names are shown as they are.
    console = Console(width=1000, markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(report.title, _table(report), *_notes(report), sep="\n")
    if json_path is not None:
        try:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        except OSError as error:
            raise InvalidInputError(f"{json_path} cannot be written: {error.strerror}") from None
    if plot_path is not None:
        from jaxserve.bench import plot

        plot.save(report, plot_path)


def raise_for_failures(report: Report) -> None:
    if count := sum(failure.count for run in report.runs for failure in run.failures):
        raise GenerationError(f"{count} of the requests failed; the report gives the reasons")


def load_label(run: Run) -> str:
    if run.replicas is not None:
        return f"1 of {run.replicas}, {run.request_rate:.4g}/s"
    if run.max_concurrency is not None:
        return f"{run.max_concurrency} open"
    return "all at once" if run.request_rate is None else f"{run.request_rate:g}/s"


def printable(text: str) -> str:
    """Spells out control characters, on which a terminal would act."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _json_value(value: object) -> object:
    if isinstance(value, list):
        return list(map(_json_value, value))
    if isinstance(value, Path):
        return printable(str(value))  # a file's name need not be valid Unicode
    return "inf" if value == float("inf") else value


def _table(report: Report) -> Table:
    rows = [_cells(run, report.simulated) for run in report.runs]
    headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*(row[header] or "-" for header in headers))
    return table


def _cells(run: Run, simulated: bool) -> dict[str, str | None]:
    def percentiles(name: str, latency: Latency | None) -> dict[str, str | None]:
        ranks = ("p50", "p99")
        return {f"{name}\n{rank} ms": f"{getattr(latency, rank):,.2f}" if latency else None for rank in ranks}

    return {
        "load": load_label(run),
        "done": str(run.completed),
        "failed": str(run.failed),
        "time\ns": f"{run.duration_s:,.2f}",
        "requests\n/s": f"{run.request_throughput:,.2f}",
        "goodput\n/s": None if run.request_goodput is None else f"{run.request_goodput:,.2f}",
        "on\ntarget": _share(run) if simulated and run.request_goodput is not None else None,
        "input\ntokens/s": f"{run.input_throughput:,.1f}",
        "output\ntokens/s": f"{run.output_throughput:,.1f}",
        **percentiles("TTFT", run.ttft_ms),
        **percentiles("gap", None if simulated else run.gap_ms),
        **percentiles("tpot", run.tpot_ms if simulated else None),
        **percentiles("e2el", run.e2el_ms if simulated else None),
        **percentiles("background\ngap", run.background_gap_ms),
    }


def _share(run: Run) -> str:
    """Rounded down, so that a share which misses the attainment does not seem to meet it."""
    return f"{1000 * run.good // (run.completed + run.failed) / 10:.1f}%"


def _notes(report: Report) -> Iterator[str]:
    if targets := report.goodput_targets_ms:
        yield "Goodput counts requests with " + " and ".join(f"{name} <= {ms:g} ms" for name, ms in targets.items())
    if "profile" in report.options:
        yield f"Recording the profile in {report.options['profile']} slowed this run"
    if "url" in report.engine:
        yield "OpenAI's API does not tell of compiles or preemptions"
    for run in report.runs:
        if run.compiles is None and "url" not in report.engine and not report.simulated:
            yield f"{load_label(run)}: the server gave no answer after the run, so its compiles are not known"
        for note in _remarks(run):
            yield printable(f"{load_label(run)}: {note}")
    if report.sizing:
        yield str(report.sizing)


def _remarks(run: Run) -> Iterator[str]:
    """What may make a row mean something else than it seems to."""
    if run.compiles:
        yield f"compiles inside the timing: {run.compiles}"
    if run.preemptions:
        yield f"the cache ran out; preemptions: {run.preemptions}"
    if run.cached_tokens:
        yield f"the prefix cache supplied {run.cached_tokens:,} of the {run.input_tokens:,} input tokens"
    if (run.tokens_per_message or 0) >= 1.05:
        yield f"a message held {run.tokens_per_message:.2f} tokens on average; gaps are between messages"
    if (run.client_cpu or 0) > _BUSY_CLIENT:
        yield f"a client process used {run.client_cpu:.0%} of a core, so the client may have set the pace"
    for failure in run.failures[:_MOST_FAILURES_SHOWN]:
        yield f"{failure.count} failed, such as {failure.example}: {failure.reason}"
    if rest := run.failures[_MOST_FAILURES_SHOWN:]:
        yield f"{sum(failure.count for failure in rest)} failed for other reasons, which --output-json lists"
