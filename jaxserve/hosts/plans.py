"""Keeps the followers' runners in step with the leader's: whatever the engine tells its own, they are told too."""

import collections
import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import msgspec
import numpy as np

from jaxserve.engine.grammars import Grammars
from jaxserve.engine.link import Message
from jaxserve.errors import EngineStoppedError
from jaxserve.request import Media, Request
from jaxserve.runner.adapters import Staged
from jaxserve.runner.launched import Launched
from jaxserve.runner.step import Runner
from jaxserve.scheduler.plan import Admission, Plan

_IN_FLIGHT = 2  # the engine records a step once it has launched the next


class Consider(Message):
    """A plan before its drafts are added."""

    plan: Plan


class Launch(Message):
    """Without the admissions and encodes, which are those of the plan that was considered."""

    plan: Plan


class Record(Message):
    number: int


class Fork(Message):
    rows: list[int]
    parents: list[int]
    tokens: list[int]


class Encode(Message):
    media: tuple[Media, ...]


class Fill(Message):
    """Comes in the middle of the launch that needs this adapter."""

    layers: list[np.ndarray]


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


def _to_array(_: type, plain: Any) -> np.ndarray:
    dtype, shape, data = plain
    return np.frombuffer(data, dtype).reshape(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode
decode = msgspec.msgpack.Decoder(Consider | Launch | Record | Fork | Encode | Fill, dec_hook=_to_array).decode


def lead(runner: Runner, send: Callable[[bytes], None]) -> None:
    """From now on, each call of the engine that changes the runner or launches a program is first sent on."""
    considered: Any = None

    def tell(owner: Any, method: str, message: Callable[..., Message]) -> None:
        def told(*arguments: Any) -> Any:
            send(encode(message(*arguments)))
            return own(*arguments)

        own = getattr(owner, method)
        setattr(owner, method, told)

    def consider(plan: Plan) -> Consider:
        nonlocal considered
        considered = dataclasses.replace(plan, admitted=tuple(map(_seeded, plan.admitted)))
        return Consider(dataclasses.replace(plan, admitted=tuple(map(_packed, considered.admitted))))

    def launch(plan: Plan, own: Callable[[Plan], Launched] = runner.launch) -> Launched:
        assert plan.number == considered.number
        send(encode(Launch(dataclasses.replace(plan, admitted=(), encodes=()))))
        launched = own(dataclasses.replace(plan, admitted=considered.admitted))
        launched.plan = plan
        return launched

    runner.launch = launch  # type: ignore[method-assign]
    tell(runner.speculator, "wanted", consider)
    tell(runner.speculator, "record", lambda plan, *_: Record(plan.number))
    tell(runner.guides, "fork", lambda *columns: Fork(*map(list, columns)))
    if runner.encoding:
        tell(runner.encoding, "outputs", lambda media: Encode(tuple(media)))
    if slots := runner.adapters:
        tell(slots, "source", lambda digest, own=slots.source: Fill(own(digest).layers))


def follow(runner: Runner, grammars: Grammars, receive: Callable[[], bytes]) -> NoReturn:
    """Every host samples the same tokens, so none are sent."""
    launches = collections.deque[Launched](maxlen=_IN_FLIGHT)
    if runner.adapters:
        runner.adapters.source = lambda _: Staged(decode(receive()).layers)
    while True:
        match decode(receive()):
            case Consider(plan):
                considered = dataclasses.replace(plan, admitted=_guided(plan.admitted, grammars))
                runner.speculator.wanted(considered)
            case Launch(plan):
                plan = dataclasses.replace(plan, admitted=considered.admitted, encodes=considered.encodes)
                launches.append(runner.launch(plan))
            case Record(number):
                launched = next(launched for launched in launches if launched.plan.number == number)
                verified = launched.wait().verified
                assert launched.forest and verified
                runner.speculator.record(launched.plan, launched.forest, verified)
            case Fork(rows, parents, tokens):
                runner.guides.fork(rows, parents, tokens)
            case Encode(media):
                assert runner.encoding
                runner.encoding.outputs(media)


def _seeded(admission: Admission) -> Admission:
    """With no seed, each runner would draw one of its own."""
    request = admission.request
    if request.params.seed not in (None, -1):
        return admission
    params = dataclasses.replace(request.params, seed=secrets.randbits(63))
    return admission._replace(request=dataclasses.replace(request, params=params))


def _packed(admission: Admission) -> Admission:
    """A compiled grammar cannot travel, but its text does. A medium's data goes once, with the plan that encodes it."""
    values = {field.name: getattr(admission.request, field.name) for field in dataclasses.fields(Request)}
    media = tuple(each._replace(medium=msgspec.structs.replace(each.medium, data=b"")) for each in admission.media)
    values["media"] = ()
    return admission._replace(request=Request(**values), media=media)


def _guided(admissions: Sequence[Admission], grammars: Grammars) -> tuple[Admission, ...]:
    grammars.hold(admission.request for admission in admissions if admission.request.grammar is not None)
    compiled: dict[str, Request] = {}
    while grammars.held:
        ready, failed = grammars.release(idle=True)
        if failed:
            raise EngineStoppedError(f"host 0 has compiled a grammar that this host cannot: {failed[0].error}")
        compiled |= {request.request_id: request for request in ready}

    def guided(admission: Admission) -> Admission:
        if (request := compiled.get(admission.request.request_id)) is None:
            return admission
        return admission._replace(request=dataclasses.replace(request, params=admission.request.params))  # its own seed

    return tuple(map(guided, admissions))
