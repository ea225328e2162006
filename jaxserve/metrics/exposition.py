"""Prometheus's text format. prometheus-client cannot write it for us: it renames counters that lack `_total`."""

from collections.abc import Mapping

from jaxserve.metrics.table import Histogram, Number

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Page:
    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}

    def counter(self, name: str, meaning: str, value: float | Number, labels: Mapping[str, object] = {}) -> None:
        self._family(name, "counter", meaning).append(_sample(name, labels, value))

    def gauge(self, name: str, meaning: str, value: float | Number, labels: Mapping[str, object] = {}) -> None:
        self._family(name, "gauge", meaning).append(_sample(name, labels, value))

    def histogram(
        self, name: str, meaning: str, value: Histogram, labels: Mapping[str, object] = {}, *, points: bool = False
    ) -> None:
        """`points` writes a bound of 1 as "1.0", as Python's servers do. Queries match a bound as text."""
        counts, total = value.read()
        bounds = [*(str(float(bound)) if points else f"{bound:g}" for bound in value.bounds), "+Inf"]
        start = f"{name}_bucket{{{_labels(labels)}{',' * bool(labels)}"
        lines = self._family(name, "histogram", meaning)
        lines += [f'{start}le="{bound}"}} {count:.0f}\n' for bound, count in zip(bounds, counts, strict=True)]
        lines += [_sample(f"{name}_sum", labels, total), _sample(f"{name}_count", labels, counts[-1])]

    def text(self) -> str:
        return "".join(line for lines in self._families.values() for line in lines)

    def _family(self, name: str, kind: str, meaning: str) -> list[str]:
        return self._families.setdefault(name, [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"])


def _labels(labels: Mapping[str, object]) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in sorted(labels.items()))


def _sample(name: str, labels: Mapping[str, object], value: float | Number) -> str:
    number = float(value.read() if isinstance(value, Number) else value)
    place = f"{name}{{{_labels(labels)}}}" if labels else name
    return f"{place} {int(number) if number.is_integer() else number}\n"
