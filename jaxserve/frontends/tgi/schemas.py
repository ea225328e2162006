"""TGI's reading of a JSON schema: an object that lists its properties gets no others."""

from typing import Any

_NAMED = ("properties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_JOINED = ("anyOf", "oneOf", "allOf", "$ref", "patternProperties")


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """One that builds an object from several parts stays as it is, since closed parts would exclude each other."""
    parts = [copy := dict(schema)]
    for part in parts:  # it grows
        listed, required, joined = part.get("properties"), part.get("required", []), part.get("allOf")
        if (listed and any(key in part for key in _JOINED)) or (isinstance(joined, list) and len(joined) > 1):
            return schema
        if (
            isinstance(listed, dict)
            and listed
            and isinstance(required, list)
            and set(map(str, required)) <= set(listed)
        ):
            part.setdefault("additionalProperties", False)
        for key, value in part.items():
            if key in _NAMED and isinstance(value, dict):
                part[key] = {name: _copied(inner, parts) for name, inner in value.items()}
            elif key in _LISTED and isinstance(value, list):
                part[key] = [_copied(inner, parts) for inner in value]
            elif key in ("items", "additionalProperties"):
                part[key] = _copied(value, parts)
    return copy


def _copied(value: Any, parts: list[dict[str, Any]]) -> Any:
    if isinstance(value, dict):
        parts.append(value := dict(value))
    return value
