"""Reads a folder that PEFT saved. It refuses one whose tensors are not just those that its settings and model imply."""

import re
from collections.abc import Iterator

from jaxserve.adapters.adapter import Adapter, Base, Factors, Place
from jaxserve.adapters.settings import Settings, read_settings
from jaxserve.adapters.tensors import TensorFile
from jaxserve.checkpoint import Checkpoint
from jaxserve.errors import InvalidInputError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MOST_CONFIG_BYTES = 1 << 20

_SHARED = {"self_attn.o_proj": ("o",), "mlp.down_proj": ("down",)}
_APART = {f"self_attn.{name}_proj": (name,) for name in "qkv"} | {"mlp.gate_proj": ("gate",), "mlp.up_proj": ("up",)}
_JOINED = {"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# The decoder's layers: in a plain model, in SmolVLM, and in LLaVA as new and old versions of transformers name them.
_IN_DECODER = re.compile(
    r"(?P<layers>(?:model|model\.text_model|model\.language_model|language_model\.model)\.layers)"
    r"\.(?P<layer>0|[1-9][0-9]{0,8})\.(?P<projection>.+)"
)

type _Modules = dict[str, dict[str, str]]  # the tensors of each, under "A" and "B"


def read(found: Checkpoint, base: Base) -> Adapter:
    config, weights = found.folder / CONFIG, found.folder / WEIGHTS
    if not config.is_file():
        raise found.missing(CONFIG, "Give the folder of an adapter, as PEFT's save_pretrained writes it.")
    if config.stat().st_size > _MOST_CONFIG_BYTES:
        raise InvalidInputError(f"{CONFIG} has over {_MOST_CONFIG_BYTES >> 20} MiB")
    settings = read_settings(found.read_json(CONFIG) or {})
    if not weights.is_file():
        raise found.missing(
            WEIGHTS,
            "Only safetensors are read, since unpickling an adapter_model.bin can run code. "
            "Load the adapter with PEFT and save it again.",
        )
    with weights.open("rb") as file:
        return Adapter.of(dict(_factors(TensorFile(file), settings, base)))


def _factors(tensors: TensorFile, settings: Settings, base: Base) -> Iterator[tuple[Place, Factors]]:
    projections = (_JOINED if base.joined else _APART) | _SHARED
    modules, layers = _modules(tensors), None
    for module, names in modules.items():
        if not (place := _IN_DECODER.fullmatch(module)):
            if tensors.read(names["B"]).any():  # training on text alone leaves a vision tower's at zero
                raise _unsupported(names["B"])
            continue
        layer, layers = int(place["layer"]), layers or place["layers"]
        if (targets := projections.get(place["projection"])) is None or place["layers"] != layers:
            raise InvalidInputError(f"it was made for another model: this one has no {module:.200}")
        if not settings.adapts(module, layer):
            raise InvalidInputError(f"it has weights for {module}, which the target_modules of {CONFIG} leave out")
        rank, scale = settings.rank_and_scale(module)
        shapes = tuple(tensors.entries[names[side]].shape for side in "AB")
        if shapes[0][:1] != (rank,):
            raise InvalidInputError(f"{names['A']} has the shape {list(shapes[0])}, but {CONFIG} gives it rank {rank}")
        for side, shape, wanted in zip("AB", shapes, base.shapes(module, layer, targets, rank), strict=True):
            if shape != wanted:
                raise InvalidInputError(
                    f"it was made for another model: {names[side]} has the shape {list(shape)}, and this one needs "
                    f"{list(wanted)}"
                )
        yield from base.split(layer, targets, (tensors.read(names["A"]), tensors.read(names["B"]), scale))
    for layer in range(base.num_layers if layers else 0):
        for module in (f"{layers}.{layer}.{projection}" for projection in projections):
            if module not in modules and settings.adapts(module, layer):
                raise InvalidInputError(
                    f"it was made for another model, or is incomplete: {CONFIG} targets {module}, and {WEIGHTS} has "
                    "no weights for it"
                )


def _modules(tensors: TensorFile) -> _Modules:
    modules: _Modules = {}
    for name in tensors.entries:
        if not (factor := _FACTOR.fullmatch(name)):
            raise _unsupported(name)
        if modules.setdefault(factor["module"], {}).setdefault(factor["side"], name) != name:
            raise InvalidInputError(f"it has {name:.200} under two names")
    for module, names in modules.items():
        if len(names) < 2:
            raise InvalidInputError(f"it has only one of lora_A and lora_B for {module:.200}")
    return modules


def _unsupported(tensor: str) -> InvalidInputError:
    return InvalidInputError(
        f"it has the tensor {tensor:.200}, which is not supported: only the projections in the language model's layers "
        "can be adapted, not the embeddings, lm_head, norms or an encoder. Merge the adapter into the model with "
        "PEFT's merge_and_unload, and serve that"
    )
