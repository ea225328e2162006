"""Calls a server through tritonclient, with plain values in place of tensors."""

import contextlib
import queue

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.server.harness import NO_RETRIES, PATIENCE

_USUAL = {"b": bool, "i": np.int32, "f": np.float32, "U": object}


def array(name, value):
    """An array is sent as it is. Anything else is one batch row."""
    if isinstance(value, np.ndarray):
        return value
    row = np.array([value if isinstance(value, list) else [value]])
    return row.astype(np.uint64 if name.endswith("seed") else _USUAL[row.dtype.kind])


def tensors(values, module=tritonclient.grpc, **encoding):
    arrays = {name: array(name, value) for name, value in values.items()}
    return [
        module.InferInput(name, one.shape, np_to_triton_dtype(one.dtype)).set_data_from_numpy(one, **encoding)
        for name, one in arrays.items()
    ]


def read(result):
    reply = result.get_response()
    names = (
        [one["name"] for one in reply["outputs"]] if isinstance(reply, dict) else [one.name for one in reply.outputs]
    )
    return {name: result.as_numpy(name) for name in names}


def texts(outputs, name="text_output"):
    return [one if isinstance(one, str) else one.decode() for one in outputs[name]]


def grpc_client(server):
    """With a connection of its own, which may reach any front end."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), NO_RETRIES]
    return tritonclient.grpc.InferenceServerClient(server.address, channel_args=options)


def http_client(server):
    return tritonclient.http.InferenceServerClient(server.url.removeprefix("http://"), network_timeout=PATIENCE)


def infer(server, model, **values):
    with grpc_client(server) as client:
        return read(client.infer(model, tensors(values), client_timeout=PATIENCE))


class Conversation:
    def __init__(self, client, **options):
        self.client, self._results = client, queue.SimpleQueue()
        client.start_stream(lambda result, error: self._results.put(error or result), **options)

    def send(self, model, request_id="", **values):
        self.client.async_stream_infer(model, tensors(values), request_id=request_id, enable_empty_final_response=True)

    def next(self):
        """A result, or an error."""
        return self._results.get(timeout=PATIENCE)

    def until_final(self, calls=1):
        """The outputs of each response, by id."""
        outputs = {}
        while calls:
            if isinstance(result := self.next(), Exception):
                raise result
            reply = result.get_response()
            outputs.setdefault(reply.id, []).append(read(result))
            calls -= reply.parameters["triton_final_response"].bool_param
        return outputs


@contextlib.contextmanager
def conversation(server, **options):
    with grpc_client(server) as client:
        try:
            yield Conversation(client, **options)
        finally:
            client.stop_stream(cancel_requests=True)


def streamed(server, model, **values):
    with conversation(server) as talk:
        talk.send(model, **values)
        return talk.until_final()[""]
