"""Makes the models of a Triton repository. Users rename them, so a model's role comes from its configuration."""

from dataclasses import dataclass, replace
from pathlib import Path

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.models import Catalogue, Habits, Model
from jaxserve.frontends.triton.schema import REQUIRED, Role, meaning_of
from jaxserve.frontends.triton.settings import Settings
from jaxserve.params import MAX_BEAMS

MAX_MODELS = 64
_DECODING_MODES = ("auto", "top_k", "top_p", "top_k_top_p", "beam_search", "medusa", "redrafter", "lookahead", "eagle")
_PIPELINES = [[*more, "engine", "postprocessing", "preprocessing"] for more in ([], ["encoders"])]


@dataclass(frozen=True)
class Repository:
    catalogue: Catalogue
    settings: dict[str, Settings]  # of every folder
    draft: str | None  # the name of the model that drafts for the main one

    @property
    def main(self) -> Model:
        return self.catalogue.models[self.catalogue.main]


def read_repository(path: str, kv_role: str | None = None) -> Repository:
    settings = {folder.name: Settings(folder) for folder in _folders(Path(path))}
    roles = {name: _role(one) for name, one in settings.items()}
    steps = {name: _steps(one, roles) for name, one in settings.items() if roles[name] in ("ensemble", "bls")}
    callers = [one for name, one in settings.items() if roles[name] == "bls"]
    draft = next(filter(None, [one.text("tensorrt_llm_draft_model_name") for one in callers]), None)
    # A disaggregated_serving_bls has an engine's tensors, and calls two builds of one model.
    joiners = {
        name: [one.text(f"{phase}_model_name") or phase for phase in ("context", "generation")]
        for name, one in settings.items()
        if roles[name] == "engine" and one.peek("context_model_name")
    }
    engines = [name for name, role in roles.items() if role in ("engine", "llmapi") and name not in joiners]
    if not engines:
        raise InvalidInputError(f"no model in {path} is TensorRT-LLM's: none has input_ids, or a model.yaml")
    # The target of a draft, else the engine of this server's phase, else one that another model calls, else the first.
    own = [pair[kv_role != "context"] for pair in joiners.values()]
    called = [name for used in steps.values() for name in used]
    main = min(engines, key=lambda name: (name == draft, name not in own, name not in called))
    twins = [name for pair in joiners.values() if main in pair for name in pair]

    models: dict[str, Model] = {}
    unavailable = {name: "jaxserve has no model of this kind" for name, role in roles.items() if role is None}
    for name, one in settings.items():
        if (role := roles[name]) is None or name in steps or name in joiners:
            continue
        if (
            name in engines
            and name not in (main, *twins)
            and (name == draft or _weights(one) != _weights(settings[main]))
        ):
            unavailable[name] = f"a server runs one model's weights, and these are those of '{main}'"
        else:
            habits, engine = _habits(one, role), main if role == "whisper" else None
            models[name] = Model(config=one.config, role=role, version=one.version, habits=habits, engine=engine)
    for name, pair in joiners.items():
        if lacking := [step for step in pair if step not in models]:
            unavailable[name] = f"it calls '{lacking[0]}', which is not served"
        else:
            one, inner = settings[name], models[pair[1]]
            one.integer("max_batch_size")
            habits = replace(inner.habits, decoupled=one.switch("decoupled", False))
            models[name] = Model(
                config=one.config, role="engine", version=one.version, habits=habits, engine=inner.name
            )
    for name, used in steps.items():
        if lacking := [step for step in used if step not in models]:
            unavailable[name] = f"it calls '{lacking[0]}', which is not served"
        elif roles[name] == "ensemble" and sorted(models[step].role for step in used) not in _PIPELINES:
            unavailable[name] = (
                "its steps are not preprocessing, TensorRT-LLM and postprocessing, or those and encoders"
            )
        elif "engine" not in (parts := {models[step].role: models[step] for step in used}):
            unavailable[name] = "it calls no TensorRT-LLM model"
        else:
            models[name] = _pipeline(settings[name], parts)
    return Repository(Catalogue(dict(sorted(models.items())), main, unavailable), settings, draft)


def _folders(path: Path) -> list[Path]:
    try:
        folders = sorted(one for one in path.iterdir() if (one / "config.pbtxt").is_file() and one.name[0] != ".")
    except OSError as error:
        raise InvalidInputError(f"--model-repository {path} cannot be read: {error.strerror}") from None
    if not 1 <= len(folders) <= MAX_MODELS:
        raise InvalidInputError(
            f"--model-repository {path} must hold 1 to {MAX_MODELS} folders with a config.pbtxt, got {len(folders)}"
        )
    return folders


def _role(settings: Settings) -> Role | None:
    config = settings.config
    inputs = {meaning_of(one.name) for one in config.input}
    if config.HasField("ensemble_scheduling"):
        return "ensemble"
    if settings.has_yaml:
        return "llmapi" if "text_input" in inputs else None
    outputs = {meaning_of(one.name) for one in config.output}
    products: dict[Role, str] = {
        "engine": "output_ids",
        "bls": "text_output",
        "preprocessing": "input_ids",
        "postprocessing": "text_output",
        "encoders": "prompt_embedding_table",
        "whisper": "transcripts",
    }
    return next((role for role, made in products.items() if made in outputs and inputs >= set(REQUIRED[role])), None)


def _steps(settings: Settings, roles: dict[str, Role | None]) -> list[str]:
    """A BLS model names its engine in a parameter, and the other two in its code."""
    if roles[settings.name] == "ensemble":
        return [step.model_name for step in settings.config.ensemble_scheduling.step]

    def find(role: Role, usual: str) -> list[str]:
        return [usual] if usual in roles else [name for name in roles if roles[name] == role][:1]

    named, encoders = settings.text("tensorrt_llm_model_name"), settings.text("multimodal_encoders_name")
    engine = [named] if named else find("engine", "tensorrt_llm")
    before, after = find("preprocessing", "preprocessing"), find("postprocessing", "postprocessing")
    return [*before, *(name for name in roles if name == encoders), *engine, *after]


def _weights(settings: Settings) -> str | None:
    return settings.peek("model") or settings.peek("gpt_model_path")


def _habits(settings: Settings, role: Role) -> Habits:
    config = settings.config
    if role == "llmapi":  # its max_batch_size is the engine's, and its tensors have no batch axis
        config.max_batch_size = settings.integer("triton_config.max_batch_size", 0) or 0
    else:
        settings.integer("max_batch_size")
    decoupled = settings.switch("decoupled", False)
    if decoupled:
        config.model_transaction_policy.decoupled = True
    if role == "preprocessing":
        return Habits(decoupled=decoupled, add_special_tokens=settings.switch("add_special_tokens", True))
    if role == "postprocessing":
        return Habits(decoupled=decoupled, skip_special_tokens=settings.switch("skip_special_tokens", True))
    if role == "whisper":
        if settings.switch("zero_pad", False):
            raise InvalidInputError(
                f"in model '{settings.name}', zero_pad must be false: Whisper always gets 30 s, as in its training"
            )
        return Habits(decoupled=decoupled, n_mels=settings.integer("n_mels"))
    return Habits(
        decoupled=decoupled,
        exclude_input_in_output=settings.switch("exclude_input_in_output", False),
        accumulate_tokens=role == "llmapi",
        normalize_log_probs=settings.switch("normalize_log_probs", True),
        max_beam_width=min(settings.integer("max_beam_width") or 1, MAX_BEAMS),
        decoding_mode=settings.choice("decoding_mode", _DECODING_MODES) or "auto",
        priority_levels=settings.integer("priority_levels") or 0,
        default_priority_level=settings.integer("default_priority_level") or 0,
    )


def _pipeline(settings: Settings, parts: dict[Role, Model]) -> Model:
    """An ensemble is decoupled if its engine is. A BLS model says so itself."""
    config, engine = settings.config, parts["engine"]
    settings.integer("max_batch_size")
    habits = engine.habits
    inner_names: dict[str, str] = {}
    if before := parts.get("preprocessing"):
        habits = replace(habits, add_special_tokens=before.habits.add_special_tokens)
    if after := parts.get("postprocessing"):
        habits = replace(habits, skip_special_tokens=after.habits.skip_special_tokens)
    for step in config.ensemble_scheduling.step:
        for inner, outer in [*step.input_map.items(), *step.output_map.items()]:
            inner_names.setdefault(outer, inner)
    if not inner_names:
        decoupled, accumulate = settings.switch("decoupled", False), settings.switch("accumulate_tokens", False)
        habits = replace(habits, decoupled=decoupled, accumulate_tokens=accumulate)
    elif habits.decoupled:
        config.model_transaction_policy.decoupled = True
    return Model(
        config=config,
        role="ensemble" if inner_names else "bls",
        version=settings.version,
        habits=habits,
        engine=engine.name,
        inner_names=inner_names,
    )
