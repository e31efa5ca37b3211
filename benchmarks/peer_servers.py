"""The servers that requests are compared with: python -m benchmarks.peer_servers KIND PORT

The HTTP ones are told what to do by the path alone, so neither pays for reading a header of its own.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
import numpy as np
import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

import opserve_kernels
from examples.local_server import free_port
from opserve_kernels._datatypes import Array
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.runtime import onnxruntime

WIDTH = 256
GRPC_SERVICE = "inference.GRPCInferenceService"
GRPC_OPTIONS = [("grpc.max_receive_message_length", -1)]


def work(path: str, body: bytes | memoryview) -> Array:
    """The same kernels as opserve's, so that only the request path differs."""
    x = np.frombuffer(body, np.float32).reshape(-1, WIDTH)
    if path == "sum":
        return np.asarray(opserve_kernels.call("sum", x=x, dims=1))
    if path == "negate":
        return np.asarray(opserve_kernels.call("multiply", x=x, y=-1))
    return np.asarray(opserve_kernels.call("full", shape=[int(path)], value=1, datatype="FP32"))


def serve_socket(port: int) -> None:
    """Blocking, one connection at a time, with one reused buffer."""
    buffer = np.empty(1 << 25, np.uint8).data
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            with listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while head := connection.recv(1024, socket.MSG_PEEK):
                    head = connection.recv(head.index(b"\r\n\r\n") + 4)
                    body = buffer[: int(head.rpartition(b": ")[2])]
                    if body:
                        connection.recv_into(body, len(body), socket.MSG_WAITALL)
                    result = work(head.split()[1][1:].decode(), body)
                    connection.sendall(
                        b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % result.nbytes, socket.MSG_MORE
                    )
                    connection.sendall(result.data)


def serve_fastapi(port: int) -> None:
    """What one would write by hand."""
    app = FastAPI()

    async def row_sums(request: Request) -> Response:
        x = np.frombuffer(await request.body(), np.float32).reshape(-1, WIDTH)
        return Response(x.sum(axis=1).tobytes(), media_type="application/octet-stream")

    app.post("/sum")(row_sums)
    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=600)


class Rows(BaseModel):
    x: list[list[float]]


def serve_onnx(port: int) -> None:
    """Serve the model that the command names, as FastAPI's guide would have it, and as cheaply as can be."""
    app = FastAPI()
    session = onnxruntime.InferenceSession(sys.argv[3])

    @app.post("/bytes")
    async def from_bytes(request: Request) -> Response:
        x = np.frombuffer(await request.body(), np.float32)[None]
        return Response(session.run(None, {"x": x})[0].tobytes(), media_type="application/octet-stream")

    @app.post("/json")
    def from_json(rows: Rows) -> dict[str, list[list[float]]]:
        return {"y": session.run(None, {"x": np.array(rows.x, np.float32)})[0].tolist()}

    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=600)


def serve_sentences(port: int, is_serial: bool) -> None:
    """Serve sentence-transformers from FastAPI's thread pool, or else one call at a time on its event loop."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(thread_count())
    app = FastAPI()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    def embed(body: dict[str, str]) -> Response:
        data = [{"index": 0, "embedding": model.encode(body["input"]).tolist()}]
        return Response(json.dumps({"data": data}), media_type="application/json")

    async def embed_on_the_loop(body: dict[str, str]) -> Response:
        return embed(body)

    app.post("/v1/embeddings")(embed_on_the_loop if is_serial else embed)
    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=600)


def _model_infer(request: Any, context: object) -> Any:
    result = work("sum" if request.model_name == "ops.sum" else "negate", request.raw_input_contents[0])
    outputs = [{"name": "out", "datatype": "FP32", "shape": result.shape}]
    return ModelInferResponse(id=request.id, outputs=outputs, raw_output_contents=[result.tobytes()])


def _listening(server: Any, model_infer: Any, port: int) -> Any:
    handler = grpc.unary_unary_rpc_method_handler(
        model_infer, ModelInferRequest.FromString, ModelInferResponse.SerializeToString
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(GRPC_SERVICE, {"ModelInfer": handler})])
    server.add_insecure_port(f"127.0.0.1:{port}")
    return server


def serve_grpc(port: int) -> None:
    server = _listening(grpc.server(ThreadPoolExecutor(), options=GRPC_OPTIONS), _model_infer, port)
    server.start()
    server.wait_for_termination()


def serve_grpc_asyncio(port: int) -> None:
    async def model_infer(request: Any, context: object) -> Any:
        return _model_infer(request, context)

    async def serve() -> None:
        server = _listening(grpc.aio.server(options=GRPC_OPTIONS), model_infer, port)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


@contextmanager
def peer_process(kind: str, *arguments: str) -> Iterator[tuple[int, int]]:
    """Run a peer, and give its process id and its port."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.peer_servers", kind, str(port), *arguments]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield process.pid, port
        finally:
            process.terminate()


@contextmanager
def peer(kind: str) -> Iterator[int]:
    with peer_process(kind) as (_, port):
        yield port


if __name__ == "__main__":
    servers: dict[str, Callable[[int], None]] = {
        "socket": serve_socket,
        "fastapi": serve_fastapi,
        "onnx": serve_onnx,
        "grpc": serve_grpc,
        "grpc-asyncio": serve_grpc_asyncio,
        "sentences": partial(serve_sentences, is_serial=False),
        "sentences-serial": partial(serve_sentences, is_serial=True),
    }
    servers[sys.argv[1]](int(sys.argv[2]))
