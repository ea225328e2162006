"""Checks a checkpoint's tensors against its model, and reads them on the host, quantised as asked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from jaxserve import checks
from jaxserve.checkpoint import Checkpoint
from jaxserve.config import QUANTIZATIONS, QUANTIZED_FORMATS
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import converted, llama, quant
from jaxserve.models.config import ModelConfig
from jaxserve.models.schemes import refuse_undeclared, unsupported
from jaxserve.models.unpacking import Projection
from jaxserve.models.weights import FLOATS, Layout, Tensor, check_tensors, list_tensors, read_tensors

# The names of a layer's key and value scales, as llm-compressor, ModelOpt and AutoFP8 write them.
_SCALE_NAMES = (("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale", "kv_scale"))
_SCALES = ("weight_scale", "weight_scale_inv", "scales")
_ROUNDED_AT_ONCE = 2**18  # values: the temporaries stay in the processor's cache
_FLOAT32 = jnp.dtype(jnp.float32)


@dataclass(frozen=True, kw_only=True)
class Source:
    """The tensors of a checkpoint that has passed every check short of reading them."""

    tensors: Mapping[str, Tensor]
    layout: Layout
    kv_scales: Mapping[str, str]  # the tensor that holds each of the model's scales for an FP8 cache
    quantization: str | None
    quantized: frozenset[str]  # the weights of the layout that `read_quantized` gives the parts of
    projections: Mapping[str, Projection] = field(default_factory=dict)  # those parts, if another tool quantised them

    @cached_property
    def ordered(self) -> bool:
        """Whether the weights have an `order`: all or none, so that the layers have one structure."""
        return any(projection.shuffled for projection in self.projections.values())

    def stacks(self, weight: str) -> list[dict[str, tuple[int, ...]]]:
        """A quantised weight's parts, in one stack unless their activation orders differ."""
        parts = self.layout[weight]
        if self.ordered and len({self.projections[name].order.tobytes() for name in parts}) > 1:
            return [{name: shape} for name, shape in parts.items()]
        return [parts]

    def read_plain(self, name: str) -> np.ndarray:
        """A tensor that is not quantised, in its own type."""
        tensor = self.tensors[name]
        return read_tensors(self.tensors, [name], FLOATS.get(tensor.dtype, _FLOAT32)).reshape(tensor.shape)

    def read_scale(self, name: str) -> Float32[np.ndarray, ""]:
        values = read_tensors(self.tensors, [name], _FLOAT32)
        if len(values) != 1 or not 0 < values[0] < math.inf:
            raise CheckpointError(
                f"{name} in {self.tensors[name].path} must be one positive number, got {values[:4]}. "
                "Calibrate the checkpoint again, with one scale a tensor."
            )
        return values.reshape(())

    def read_quantized(self, name: str) -> dict[str, np.ndarray]:
        """A matrix as the fields of its weight type, rounded now unless it is stored so."""
        assert self.quantization is not None
        tensor, module = self.tensors[name], name.removesuffix("weight")
        if name in self.projections:
            fields = self.projections[name].read() | ({"order": self.projections[name].order} if self.ordered else {})
        elif module + "weight_scale" not in self.tensors:
            fields = _round(self.quantization, self.read_plain(name))
        else:
            fields = {
                key: read_tensors(self.tensors, [module + key], kind.dtype).reshape(kind.shape)
                for key, kind in quant.tensor_types(self.quantization, *self._shape(name)).items()
            }
        if not np.isfinite(fields["weight_scale"]).all():
            raise CheckpointError(f"{name} in {tensor.path} has values that are not finite. Download or save it again.")
        if self.quantization == "fp8_static":
            fields["input_scale"] = self.read_scale(module + "input_scale")
        return fields

    def _shape(self, name: str) -> tuple[int, ...]:
        return next(parts[name] for parts in self.layout.values() if name in parts)


def _round(quantization: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    """NumPy gives the same bits on every machine, which a GPU's division does not."""
    rows = max(1, _ROUNDED_AT_ONCE // matrix.shape[1])
    with np.errstate(invalid="ignore"):  # the caller refuses what is not finite
        pieces = [
            quant.quantize(quantization, matrix[start : start + rows].astype(np.float32))
            for start in range(0, len(matrix), rows)
        ]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def choose_quantization(checkpoint: Checkpoint, config: ModelConfig, asked: str | None) -> str | None:
    """What the option means for this checkpoint. Needs no weights, so a mistake costs no download."""
    checks.one_of("quantization", asked, (None, *QUANTIZATIONS, *QUANTIZED_FORMATS))
    stored, scheme = config.quantization, config.scheme
    if asked in QUANTIZED_FORMATS:
        if scheme is None or scheme.method != QUANTIZED_FORMATS[asked]:
            raise InvalidInputError(
                f"quantization is {asked!r}, but {checkpoint.name} is stored as {scheme or stored or config.dtype}. "
                "That value names the format of a checkpoint that is quantised already. Leave the option out"
                + ("." if stored else f", or round the weights with one of {', '.join(QUANTIZATIONS)}.")
            )
        return stored
    if asked == "fp8" and scheme and scheme.levels == "fp8" and stored not in quant.FP8_KINDS:
        return stored
    # Scales a token need nothing stored, so they can replace a published checkpoint's static ones.
    per_token = (stored, asked) == ("fp8_static", "fp8") and not converted.is_converted(checkpoint)
    if stored and asked not in (None, stored) and not per_token:
        raise InvalidInputError(
            f"quantization is {asked!r}, but {checkpoint.name} is stored as {stored!r}. Leave the option out, or start "
            "from the model that it was made from."
        )
    chosen = asked or stored
    group = quant.GROUP_SIZES.get(chosen or "", 1)
    for width in config.widths:
        if width % group:
            other = "'int4', whose groups are 64" if group > 64 and width % 64 == 0 else "'int8' or 'fp8'"
            raise InvalidInputError(
                f"quantization {chosen!r} has groups of {group} inputs, which do not divide this model's width of "
                f"{width}. Choose {other}."
            )
    return chosen


def open_source(checkpoint: Checkpoint, config: ModelConfig, quantization: str | None) -> Source:
    """`quantization` is from `choose_quantization`."""
    return make_source(checkpoint, stored_tensors(checkpoint), config, quantization)


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Downloads the weights, and lists them."""
    if converted.is_converted(checkpoint):
        return converted.list_tensors(checkpoint)
    return list_tensors(checkpoint.weight_files())


def make_source(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], config: ModelConfig, quantization: str | None
) -> Source:
    """`tensors` are all of a Llama's and no others, under the names that a Llama's own checkpoint gives them."""
    kv_scales = _find_kv_scales(checkpoint.name, tensors, config.num_layers)
    # Llama 2 checkpoints also store RoPE's frequencies, which follow from the configuration.
    spare = {name for name in tensors if name.endswith("rotary_emb.inv_freq")}.union(kv_scales.values())
    # As in transformers, a stored head is used even if the configuration ties it to the embedding.
    layout = llama.layout(config, own_head=llama.HEAD in tensors or not config.tie_word_embeddings)
    if config.scheme and config.family.joined:  # GPTQModel saves Phi-3's gate and up projections apart
        apart = llama.layout(replace(config, model_type="llama"), own_head=False)
        for weight in llama.projections(layout):
            if all(name.removesuffix("weight") + "qweight" in tensors for name in apart[weight]):
                layout[weight] = apart[weight]
    shapes = {name: shape for parts in layout.values() for name, shape in parts.items()}
    quantized = llama.projections(layout) if quantization else []
    if config.quantization:
        quantized = _find_quantized(checkpoint.name, tensors, layout, config)
    else:
        refuse_undeclared(checkpoint.name, tensors)
    projections, fillers = {}, []
    for name in (name for weight in quantized for name in layout[weight]):
        module = name.removesuffix("weight")
        if config.scheme and quantization:
            projections[name] = projection = Projection(config.scheme, quantization, tensors, module, *shapes.pop(name))
            shapes |= projection.shapes()
            spare |= projection.unused()
            fillers += [bias] if (bias := module + "bias") in tensors and bias not in shapes else []
        elif config.quantization:
            kinds = quant.tensor_types(config.quantization, *shapes[name])
            shapes |= {module + key: kind.shape for key, kind in kinds.items()}
        if quantization == "fp8_static" and module + "input_scale" not in tensors:
            raise CheckpointError(
                f"{checkpoint.name} has no {module}input_scale, which quantization 'fp8_static' needs. Choose 'fp8', "
                "which needs no calibration."
            )
        if quantization in quant.FP8_KINDS:
            spare.add(module + "input_scale")
    # AutoGPTQ gives a bias of zeros to a projection that has none.
    spare.update(name for name in fillers if not read_tensors(tensors, [name], _FLOAT32).any())
    check_tensors(checkpoint.name, {name: tensors[name] for name in tensors if name not in spare}, shapes)
    return Source(
        tensors={**tensors, **{name: tensors[projection.names[0]] for name, projection in projections.items()}},
        layout=layout,
        kv_scales=kv_scales,
        quantization=quantization,
        quantized=frozenset(quantized),
        projections=projections,
    )


def _find_quantized(checkpoint: str, tensors: Mapping[str, Tensor], layout: Layout, config: ModelConfig) -> list[str]:
    """A checkpoint may leave some projections as they were. Its tensors show which, whatever its settings ignore."""

    def is_plain(name: str) -> bool:
        return name in tensors and tensors[name].dtype in FLOATS

    for module in ("model.embed_tokens", "lm_head"):
        if any(f"{module}.{scale}" in tensors for scale in _SCALES):
            raise unsupported(checkpoint, f"a quantised {module}")
    quantized = [weight for weight in llama.projections(layout) if not all(map(is_plain, layout[weight]))]
    if not quantized or not tensors:
        raise CheckpointError(
            f"{checkpoint} is said to be stored as {config.scheme or config.quantization}, but has no such weights. "
            "Check that config.json belongs to these weights."
        )
    for name in (name for weight in quantized for name in layout[weight] if is_plain(name)):
        raise CheckpointError(
            f"{name} in {tensors[name].path} is not quantised, but a projection of the same input is. "
            "Quantise all of them or none."
        )
    return quantized


def _find_kv_scales(checkpoint: str, tensors: Mapping[str, Tensor], num_layers: int) -> dict[str, str]:
    """A checkpoint has all of them or none."""
    for k, v in _SCALE_NAMES:
        names = kv_scale_names(num_layers, k, v)
        missing = [name for name in names.values() if name not in tensors]
        if not missing:
            return names
        if len(missing) < len(names):
            raise CheckpointError(f"{checkpoint} has some KV cache scales but lacks {missing[0]}. Calibrate it again.")
    return {}


def kv_scale_names(num_layers: int, k: str = "k_scale", v: str = "v_scale") -> dict[str, str]:
    return {
        f"{i}.{ours}": f"model.layers.{i}.self_attn.{theirs}"
        for i in range(num_layers)
        for ours, theirs in (("k_scale", k), ("v_scale", v))
    }
