"""How a feature adds to a step's batch, with no branch in the runner."""

from collections.abc import Iterator
from typing import Any, Protocol

from jaxserve.runner.batch import Fields
from jaxserve.runner.programs import Call
from jaxserve.scheduler.plan import Plan


class Rider(Protocol):
    """Keeps arrays on the device that the model reads, as adapters' weights and encoders' outputs."""

    def prepare(self, plan: Plan) -> None:
        """Launches what must come before the plan's step."""

    def inputs(self, fields: Fields) -> dict[str, Any]:
        """Fields of the model's `Batch`, for a packed step. Their shapes follow from the step's bucket alone."""

    def calls(self) -> Iterator[Call]:
        """Every variant of its own programs."""

    def rehearse(self) -> None:
        """Runs each of them, and changes nothing."""
