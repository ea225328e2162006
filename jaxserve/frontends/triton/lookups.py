"""What a server says of itself and its models. The fields have the same names over gRPC and in JSON."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from jaxserve import __version__
from jaxserve.frontends.errors import UnsupportedError
from jaxserve.frontends.triton.models import Model, Port
from jaxserve.frontends.triton.service import Service
from jaxserve.metrics.recorder import ModelCalls

_EXTENSIONS = ("binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters", "statistics")


def server_metadata() -> dict[str, Any]:
    return {"name": "jaxserve", "version": __version__, "extensions": _EXTENSIONS}


def model_metadata(model: Model) -> dict[str, Any]:
    def listed(ports: dict[str, Port]) -> list[dict[str, Any]]:
        return [{"name": port.name, "datatype": port.datatype, "shape": port.shape} for port in ports.values()]

    return {
        "name": model.name,
        "versions": [model.version],
        "platform": model.config.platform or model.config.backend,
        "inputs": listed(model.inputs),
        "outputs": listed(model.outputs),
    }


def as_json(message: Any) -> dict[str, Any]:
    """As Triton shows a configuration: unlike protobuf's own JSON, with 64-bit integers as numbers."""

    def plain(field: FieldDescriptor, value: Any) -> Any:
        if field.enum_type is not None and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        return value if field.message_type is None else as_json(value)

    shown: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            shown[field.name] = {str(key): plain(field.message_type.fields[1], value[key]) for key in sorted(value)}
        elif field.is_repeated:
            shown[field.name] = [plain(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            shown[field.name] = plain(field, value)
    return shown


def index(service: Service, repository_name: str, only_ready: bool) -> list[dict[str, str]]:
    if repository_name:
        raise UnsupportedError("repository_name is not supported: there is one repository")
    catalogue = service.catalogue
    entries = [{"name": name, "version": model.version, "state": "READY"} for name, model in catalogue.models.items()]
    if not only_ready:
        entries += [
            {"name": name, "state": "UNAVAILABLE", "reason": why} for name, why in catalogue.unavailable.items()
        ]
    return sorted(entries, key=lambda entry: entry["name"])


def statistics(service: Service, name: str, version: str) -> dict[str, Any]:
    models = [service.find(name, version)] if name else service.catalogue.models.values()
    return {"model_stats": [_model_statistics(model, service.counts[model.name]) for model in models]}


def _model_statistics(model: Model, calls: ModelCalls) -> dict[str, Any]:
    successes, failures = calls.successes.read(), sum(number.read() for number in calls.failures.values())
    durations = {
        "success": (successes, calls.success_time.read()),
        "fail": (failures, calls.failure_time.read()),
        "queue": (successes, calls.queue_time.read()),
        "compute_input": (successes, calls.input_time.read()),
        "compute_infer": (successes, calls.compute_time.read()),
        "compute_output": (successes, calls.output_time.read()),
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(1000 * calls.last_call()),
        "inference_count": int(calls.inferences.read()),
        "execution_count": int(successes),
        "inference_stats": {
            name: {"count": int(count), "ns": max(int(1e9 * seconds), 0)}
            for name, (count, seconds) in durations.items()
        },
    }
