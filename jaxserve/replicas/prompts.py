"""Finds the marks of a call's prompt. They only guide the routing: the replica judges the call."""

import msgspec
import numpy as np

from jaxserve.frontends import bodies
from jaxserve.frontends.errors import MalformedError
from jaxserve.replicas.policy import Mark, marks_of
from jaxserve.v1 import inference_pb2 as pb


class _Body(msgspec.Struct):
    """As it was written, unparsed: a client writes a chat's history the same way each turn."""

    model: msgspec.Raw = msgspec.Raw()
    cache_salt: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()  # TGI's


def of_json(raw: bytes) -> list[Mark]:
    try:
        body = bodies.decode(raw, _Body)
    except MalformedError:
        return []
    prompt = b"".join([body.tools, body.messages, body.prompt, body.inputs])
    return marks_of(prompt, b"\0".join([body.model, body.cache_salt]))


def of_message(request: object) -> list[Mark]:
    if not isinstance(request, pb.GenerateRequest):
        return []
    turns = [turn.SerializeToString() for turn in request.messages]
    ids = np.array(request.prompt_token_ids, "<i4").tobytes()  # a token's text has about four bytes too
    prompt = b"".join([*request.images, *turns, request.prompt.encode(), ids])
    return marks_of(prompt, f"{request.adapter}\0{request.cache_salt}".encode())
