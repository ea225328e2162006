"""Reads how a checkpoint's image processor resizes and normalises, with transformers' defaults."""

from typing import Any

from PIL.Image import Resampling

from jaxserve import checks
from jaxserve.media.tiles import Processor
from jaxserve.models.vision.config import Json, TowerConfig, section

_CLIP = {
    "resample": Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
}
_SIGLIP = {"resample": Resampling.BICUBIC, "image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}}
_SMOLVLM = _SIGLIP | {
    "resample": Resampling.LANCZOS,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
}
_FOR_LLAVA = {"CLIP": _CLIP, "Llava": _CLIP, "Siglip": _SIGLIP}
_LONGEST = 1 << 14


def read_processor(given: Json, tower: TowerConfig) -> Processor:
    kind = "SmolVLM" if tower.shuffle else _kind(given, tower)
    raw = _FOR_LLAVA.get(kind, _SMOLVLM) | {key: value for key, value in given.items() if value is not None}
    checks.one_of("do_resize", raw.get("do_resize", True), (True,))
    rescales, normalizes = (checks.boolean(key, raw.get(key, True)) for key in ("do_rescale", "do_normalize"))
    mean, std = _channels("image_mean", raw["image_mean"], 0), _channels("image_std", raw["image_std"], 1e-6)
    return Processor(
        image_token_id=tower.image_token_id,
        side=tower.image_size,
        resample=checks.integer("resample", raw["resample"], 0, max(Resampling)),
        rescale_factor=checks.number("rescale_factor", raw.get("rescale_factor", 1 / 255), 0) if rescales else 1.0,
        image_mean=mean if normalizes else (0.0,) * 3,
        image_std=std if normalizes else (1.0,) * 3,
        **_splitting(raw, tower) if tower.shuffle else _cropping(raw, tower, kind, mean),
    )


def usual_settings(tower: TowerConfig) -> Json:
    """For random weights that come with no processor."""
    side = tower.image_size
    if tower.shuffle:
        return {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    return {"size": side, "crop_size": side}


def _kind(given: Json, tower: TowerConfig) -> str:
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    if named is None:
        return "CLIP" if tower.clip else "Siglip"
    if (kind := str(named).partition("ImageProcessor")[0].removesuffix("FeatureExtractor")) not in _FOR_LLAVA:
        checks.refuse("image_processor_type", "CLIPImageProcessor, LlavaImageProcessor or SiglipImageProcessor", named)
    return kind


def _splitting(raw: Json, tower: TowerConfig) -> Json:
    longest, side = (
        checks.integer(f"the longest_edge of {key}", section(raw, key).get("longest_edge"), 1, _LONGEST)
        for key in ("size", "max_image_size")
    )
    _check_tile("max_image_size", (side, side), tower)
    return {"longest_edge": longest, "split": checks.boolean("do_image_splitting", raw["do_image_splitting"])}


def _cropping(raw: Json, tower: TowerConfig, kind: str, mean: tuple[float, ...]) -> Json:
    checks.one_of("use_square_size", raw.get("use_square_size", False), (False,))
    pads = kind == "Llava" and checks.boolean("do_pad", raw.get("do_pad", False))
    size = {"shortest_edge": raw["size"]} if isinstance(raw["size"], int) and kind != "Siglip" else raw["size"]
    shortest = both = None
    if isinstance(size, dict) and [key for key in size if size[key] is not None] == ["shortest_edge"]:
        shortest = checks.integer("the shortest_edge of size", size["shortest_edge"], 1, _LONGEST)
    else:
        both = _pair("size", size)
    if checks.boolean("do_center_crop", raw.get("do_center_crop", False)):
        _check_tile("crop_size", _pair("crop_size", raw.get("crop_size")), tower)
    else:
        _check_tile("size", both or (shortest, shortest if pads else "any"), tower)
    color = tuple(int(value * 255) for value in mean) if pads else None
    return {"pad_color": color, "shortest_edge": shortest, "size": both}


def _pair(field: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, dict) else {"width": size, "height": size}
    width, height = (
        checks.integer(f"the {key} of {field}", sides.get(key), 1, _LONGEST) for key in ("width", "height")
    )
    return width, height


def _check_tile(field: str, size: tuple[object, object], tower: TowerConfig) -> None:
    if size != (tower.image_size,) * 2:
        checks.refuse(field, f"the tower's image_size, {tower.image_size} on both sides", size)


def _channels(field: str, given: Any, low: float) -> tuple[float, ...]:
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3:
        checks.refuse(field, "one number or three", given)
    return tuple(checks.number(field, value, low) for value in values)
