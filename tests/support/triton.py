"""Triton's four stock clients behind one blocking interface, so that a test can run on each."""

import asyncio
import inspect
import threading
from functools import cache

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import np_to_triton_dtype

MODULES = {
    "http": tritonclient.http,
    "http-asyncio": tritonclient.http.aio,
    "grpc": tritonclient.grpc,
    "grpc-asyncio": tritonclient.grpc.aio,
}


def tensor(module, name, array, **options):
    array = np.asarray(array)
    return module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **options)


class Triton:
    def __init__(self, server, kind, **options):
        self.module, self.is_grpc, self._loop = MODULES[kind], "grpc" in kind, None
        address = server.grpc_address if self.is_grpc else server.address

        async def connect():
            return self.module.InferenceServerClient(address, **options)

        if "asyncio" in kind:
            self._loop = _shared_loop()
            self.client = self.wait(connect())
        else:
            self.client = self.module.InferenceServerClient(address, **options)

    def wait(self, result):
        return asyncio.run_coroutine_threadsafe(result, self._loop).result() if inspect.iscoroutine(result) else result

    def __getattr__(self, method):
        """Return one of the client's methods. A protobuf message comes back as the JSON that HTTP would give."""

        def call(*arguments, **options):
            result = self.wait(getattr(self.client, method)(*arguments, **options))
            is_message = hasattr(result, "DESCRIPTOR")
            return MessageToDict(result, True, preserving_proto_field_name=True) if is_message else result

        return call

    def run(self, model, inputs, outputs=None, class_count=0, **options):
        wanted = outputs and [self.module.InferRequestedOutput(name, class_count=class_count) for name in outputs]
        return self.infer(model, [tensor(self.module, *each) for each in inputs.items()], outputs=wanted, **options)

    def config(self, model):
        config = self.get_model_config(model)
        return config["config"] if self.is_grpc else config

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


@cache
def _shared_loop():
    """gRPC's asyncio poller belongs to the first loop that uses it, so every client here shares one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
