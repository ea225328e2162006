"""From `response_format`, `structured_outputs`, `guided_*` and a forced tool call to the one grammar of a request."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.openai.bodies import Body, Function, converted, without_nulls
from jaxserve.frontends.tgi.schemas import closed
from jaxserve.params import GUIDES, SamplingParams
from jaxserve.text import grammar
from jaxserve.text.reasoning import CLOSE, OPEN, Thinking
from jaxserve.text.tokenizer import Tokenizer

_KINDS = {"json": "json_schema", **{name: name for name in (*GUIDES[1:], "structural_tag")}}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MAX_STRUCTURES = 256
_TEXT = "TEXT: /(?s:.*)/"


class Guide(NamedTuple):
    source: str  # the field that asked for it
    kind: str  # a field of `SamplingParams`, or "structural_tag"
    value: Any


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    json_schema: _Schema | None = None
    value: Any = None  # TGI's form, which alone has the last two types


class _Spacing(msgspec.Struct):
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any]


class _Tags(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def asked_guide(body: Body, tokenizer: Tokenizer | None) -> Guide | None:
    structured = without_nulls(converted("structured_outputs", body.get("structured_outputs") or {}, dict))
    guides = [
        *(Guide(f"structured_outputs.{name}", kind, structured.get(name)) for name, kind in _KINDS.items()),
        *(Guide(f"guided_{name}", kind, body.get(f"guided_{name}")) for name, kind in _KINDS.items()),
        *(Guide(name, name, body.get(name)) for name in (*GUIDES, "structural_tag")),
        *_response_format(body.get("response_format")),
    ]
    guides = [guide for guide in guides if guide.value is not False and guide.value not in (None, "")]
    if len(guides) > 1:
        raise InvalidInputError(
            f"{guides[0].source} cannot be given with {guides[1].source}: a request has one grammar"
        )
    if structured.get("disable_additional_properties"):
        raise InvalidInputError(
            "structured_outputs.disable_additional_properties is not supported: set additionalProperties in the schema"
        )
    if not guides:
        return None
    if (guide := guides[0]).kind == "structural_tag":
        return Guide(guide.source, "grammar", _tagged_text(guide, tokenizer))
    older = without_nulls({"whitespace_pattern": body.get("guided_whitespace_pattern")})
    return _spaced(guide, converted("structured_outputs", older | structured, _Spacing))


def arguments_guide(function: Function) -> Guide:
    return Guide("tool_choice", "json_schema", _arguments(function))


def calls_guide(functions: Sequence[Function], *, several: bool) -> Guide:
    """A list of calls. An `$id` keeps each tool's `$ref`s pointing into its own schema."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "parameters": {"$id": f"urn:tool:{index}"} | _arguments(function),
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}} | ({} if several else {"maxItems": 1})
    return Guide("tool_choice", "json_schema", schema)


def guide_fields(guide: Guide | None, thinking: Thinking, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The keyword of `SamplingParams`. It may take a tenth of a second. A grammar holds only after the reasoning."""
    if guide is None:
        return {}
    try:
        value = getattr(SamplingParams(**{guide.kind: guide.value}), guide.kind)
        translation = grammar.translated(guide.kind, value)
    except InvalidInputError as error:
        raise InvalidInputError(f"{guide.source}: {error}") from None
    if thinking == "never":
        return {guide.kind: value}
    inner = json.loads(translation)["grammars"][0] if translation.startswith("{") else {"lark_grammar": translation}
    answer = f"%lark {{\n{lark}\n}}" if (lark := inner["lark_grammar"]) else f"%json {_json(inner['json_schema'])}"
    opening, closing = (added_token(tokenizer, tag) for tag in (OPEN, CLOSE))
    if thinking == "tagged":
        start = f"({_tag(OPEN, opening)} thought)?"
    else:  # as text, the opening tag is part of the thought
        start = "thought" if opening is None else f"<[{opening}]>? thought"
    thought = f"thought: {_text_until('close', closing)} /\\n{{1,2}}/?"
    rules = [f"start: {start} answer", thought, _spelled("close", CLOSE), _TEXT, f"answer: {answer}"]
    return {"grammar": "\n".join(rules)}


def added_token(tokenizer: Tokenizer | None, text: str) -> int | None:
    """The id of a tag such as `<think>`, if it is a token. No text in a grammar matches such a token."""
    is_tag = len(text) > 2 and text[0] + text[-1] in ("<>", "[]")
    return tokenizer.vocabulary.backend.token_to_id(text) if tokenizer and is_tag else None


def _tag(text: str, token: int | None) -> str:
    if token is None:
        return _json(text) if text else ""
    return f"({_json(text)} | <[{token}]>)"


def _spelled(rule: str, tag: str) -> str:
    return f"{rule}[lazy]: TEXT {_json(tag)}"


def _text_until(spelled_rule: str, token: int | None) -> str:
    return spelled_rule if token is None else f"({spelled_rule} | TEXT <[{token}]>)"


def _response_format(given: object) -> list[Guide]:
    wanted = converted("response_format", given, _Format | None)
    if wanted is None or wanted.type == "text":
        return []
    if wanted.value is not None:
        return [_as_tgi_reads(wanted)]
    if wanted.type in ("json", "regex"):
        raise InvalidInputError(f"response_format of type {wanted.type} needs a value")
    if wanted.type != "json_schema":
        return [Guide("response_format", wanted.type, wanted.type == "json_object" or given)]
    if wanted.json_schema is None:
        raise InvalidInputError("response_format of type json_schema needs a json_schema, with a schema in it")
    return [Guide("response_format", "json_schema", wanted.json_schema.schema)]


def _as_tgi_reads(wanted: _Format) -> Guide:
    if wanted.type == "regex":
        return Guide("response_format", "regex", wanted.value)
    guide = Guide("response_format", "json_schema", wanted.value)
    if wanted.type == "json_schema":
        guide = guide._replace(value=converted("response_format.value", wanted.value, _Schema).schema)
    return guide._replace(value=closed(_object(guide)))


def _arguments(function: Function) -> dict[str, Any]:
    schema = function.parameters or function.arguments
    return {"type": "object"} | schema if schema else _NO_ARGUMENTS


def _spaced(guide: Guide, spacing: _Spacing) -> Guide:
    if spacing == _Spacing() or guide.kind not in ("json_schema", "json_object"):
        return guide
    pattern = None if spacing.disable_any_whitespace else spacing.whitespace_pattern or None
    schema = {"type": "object"} if guide.kind == "json_object" else _object(guide)
    options = {"whitespace_flexible": False, "whitespace_pattern": pattern}
    return Guide(guide.source, "json_schema", schema | {"x-guidance": options})


def _tagged_text(guide: Guide, tokenizer: Tokenizer | None) -> str:
    """Free text in which a trigger starts one of the structures."""
    if "format" in (given := _object(guide)):
        raise InvalidInputError(f"{guide.source} with a format is not supported: give structures and triggers")
    tags, rules, options = converted(guide.source, given, _Tags), [_TEXT], []
    structures = checks.items("structures", tags.structures, _MAX_STRUCTURES)
    triggers = list(filter(None, checks.items("triggers", tags.triggers, _MAX_STRUCTURES)))
    for index, structure in enumerate(structures):
        if (trigger := next(filter(structure.begin.startswith, triggers), None)) is None:
            checks.refuse("each begin of structures", "text that starts with a trigger", structure.begin)
        rules.append(_spelled(f"trigger{index}", trigger))
        head = _text_until(f"trigger{index}", added_token(tokenizer, trigger))
        begin, end = structure.begin[len(trigger) :], _tag(structure.end, added_token(tokenizer, structure.end))
        options.append(f"{head} {_tag(begin, None)} %json {_json(structure.schema)} {end}")
    if not options:
        checks.refuse("structures", "a list that is not empty", structures)
    return "\n".join([f"start: ({' | '.join(options)})* TEXT", *rules])


def _object(guide: Guide) -> dict[str, Any]:
    """A value that may come as JSON text."""
    if not isinstance(guide.value, str):
        return converted(guide.source, guide.value, dict)
    try:
        return msgspec.json.decode(grammar.checked_file(guide.source, guide.value), type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInputError(f"{guide.source} must be a JSON object: {error}") from None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
