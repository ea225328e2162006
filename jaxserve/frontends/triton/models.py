"""The models that Triton's clients see. Each is a way into the one engine, or into its tokenizer."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxserve.config import EngineInfo
from jaxserve.frontends.triton import messages
from jaxserve.frontends.triton.schema import FORMS, REQUIRED, SPLIT_MODELS, STANDARD_MODELS, Role, meaning_of
from jaxserve.params import MAX_BEAMS

MAX_BATCH_SIZE = 1024
_STANDARD_BATCH_SIZE = 256
# perf_analyzer looks up every ensemble's steps.
_STANDARD_STEPS = [
    {"model_name": name, "model_version": -1} for name in ("preprocessing", "tensorrt_llm", "postprocessing")
]


class Port(NamedTuple):
    """An input or output, as its model declares it."""

    name: str
    meaning: str
    datatype: str
    shape: tuple[int, ...]  # with the batch axis, if the model has one


@dataclass(frozen=True, kw_only=True)
class Habits:
    """What a configuration decides about each call."""

    decoupled: bool | None = None  # None takes streams and unary calls alike
    exclude_input_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    accumulate_tokens: bool = False
    normalize_log_probs: bool = True
    max_beam_width: int = MAX_BEAMS
    decoding_mode: str = "auto"
    priority_levels: int = 0
    default_priority_level: int = 0
    n_mels: int | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    config: Any  # a ModelConfig
    role: Role
    version: str = "1"
    habits: Habits = field(default_factory=Habits)
    engine: str | None = None  # the model under which an ensemble's or a BLS model's calls are counted too
    inner_names: Mapping[str, str] = field(default_factory=dict)  # of an ensemble's tensors, in its steps

    @functools.cached_property
    def name(self) -> str:
        return self.config.name

    @functools.cached_property
    def max_batch_size(self) -> int:
        return min(self.config.max_batch_size, MAX_BATCH_SIZE)

    @functools.cached_property
    def inputs(self) -> dict[str, Port]:
        return self._ports(self.config.input)

    @functools.cached_property
    def outputs(self) -> dict[str, Port]:
        return self._ports(self.config.output)

    def input_name(self, meaning: str) -> str:
        return next((port.name for port in self.inputs.values() if port.meaning == meaning), meaning)

    def misfit(self, info: EngineInfo) -> str | None:
        """Why it cannot be served with this checkpoint, if it cannot."""
        encoder, bins = info.encoder, self.habits.n_mels
        if self.role == "encoders" and (encoder is None or encoder.cross):
            return f"{info.model} takes no images"
        if self.role == "whisper":
            if encoder is None or encoder.kind != "whisper":
                return f"{info.model} is not a Whisper"
            if bins not in (None, encoder.shape[0]):
                return f"its n_mels is {bins}, but {info.model} has {encoder.shape[0]} mel bins"
        return None

    def _ports(self, declared: Any) -> dict[str, Port]:
        batch = (-1,) if self.max_batch_size else ()
        return {
            one.name: Port(
                one.name,
                meaning_of(self.inner_names.get(one.name, one.name)),
                messages.datatype_of(one.data_type),
                (*batch, *one.dims),
            )
            for one in declared
        }


@dataclass(frozen=True)
class Catalogue:
    models: dict[str, Model]
    main: str  # the model whose settings and load are the engine's
    unavailable: dict[str, str] = field(default_factory=dict)  # the reason, by name


def standard_catalogue(info: EngineInfo | None = None) -> Catalogue:
    """Without `info`, the models that every checkpoint has."""

    def declared(name: str) -> dict[str, Any]:
        datatype, dims = FORMS[meaning_of(name)]
        return {"name": name, "data_type": messages.config_type(datatype), "dims": dims}

    models = {}
    for name, role, inputs, outputs in STANDARD_MODELS:
        if name in SPLIT_MODELS and not (info and info.kv_instance):
            continue
        required = [one for one in inputs.split() if meaning_of(one) in REQUIRED[role] and role != "encoders"]
        config = messages.message("ModelConfig")(
            name=name,
            platform="ensemble" if role == "ensemble" else "",
            backend={"ensemble": "", "engine": "tensorrtllm"}.get(role, "python"),
            max_batch_size=_STANDARD_BATCH_SIZE,
            input=[declared(one) | {"optional": one not in required} for one in inputs.split()],
            output=[declared(one) for one in outputs.split()],
            model_transaction_policy={"decoupled": role in ("ensemble", "bls", "engine")},
            ensemble_scheduling={"step": _STANDARD_STEPS} if role == "ensemble" else None,
        )
        engine = "tensorrt_llm" if role in ("ensemble", "bls", "whisper") else None
        model = Model(config=config, role=role, engine=engine)
        if role not in ("encoders", "whisper") or (info and not model.misfit(info)):
            models[name] = model
    return Catalogue(models, "tensorrt_llm")
