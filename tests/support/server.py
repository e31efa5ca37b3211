"""A real server on loopback, and an HTTP client that shares no code with the product."""

import http.client
import io
import json
import logging.handlers
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple
from urllib.parse import urlsplit

import ml_dtypes
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import opserve

HEADER_LENGTH = "Inference-Header-Content-Length"
OPSERVE = (sys.executable, "-m", "opserve")


def datatype(array):
    name = array.dtype.name.upper()
    return {"BFLOAT16": "BF16"}.get(name, name.replace("FLOAT", "FP"))


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "BF16" else name.lower().replace("fp", "float"))


def npy(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()


def json_tensor(name, values, kind="FP32", shape=None):
    return {"name": name, "datatype": kind, "shape": np.shape(values) if shape is None else shape, "data": values}


def binary_request(inputs, parameters=None, **members):
    entries = [
        {"name": name, "datatype": datatype(a), "shape": a.shape, "parameters": {"binary_data_size": a.nbytes}}
        for name, a in inputs.items()
    ]
    parameters = {"binary_data_output": True, **(parameters or {})}
    header = json.dumps({"inputs": entries, "parameters": parameters, **members}).encode()
    return header + b"".join(a.tobytes() for a in inputs.values()), {HEADER_LENGTH: str(len(header))}


def step(name, op, /, **args):
    return {"name": name, "op": op, "args": args}


def model_step(name, model, /, **args):
    return {"name": name, "model": model, "args": args}


def texts_in(packed):
    stream = io.BytesIO(packed)
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length, "little"))


def refuse_constant(word):
    raise AssertionError(f"{word} is not JSON")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(
            self.body[: int(self.headers.get(HEADER_LENGTH, len(self.body)))], parse_constant=refuse_constant
        )

    @property
    def outputs(self):
        assert self.status == 200, self.body
        at, outputs = int(self.headers.get(HEADER_LENGTH, 0)), {}
        for entry in self.json["outputs"]:
            dtype = dtype_named(entry["datatype"])
            if "data" in entry:
                flat = np.array(entry["data"], dtype)
            elif entry["datatype"] == "BYTES":
                size = entry["parameters"]["binary_data_size"]
                flat = np.array(list(texts_in(self.body[at : at + size])), object)
                at += size
            else:
                size = entry["parameters"]["binary_data_size"]
                flat, at = np.frombuffer(self.body[at : at + size], dtype), at + size
            outputs[entry["name"]] = flat.reshape(entry["shape"])
        return outputs

    @property
    def out(self):
        return np.load(io.BytesIO(self.body)) if self.body.startswith(b"\x93NUMPY") else self.outputs["out"]

    @property
    def version(self):
        assert self.status == 200, self.body
        return self.json["parameters"]["version"]

    def is_error(self, status, code, *words):
        assert (self.status, self.json.get("code")) == (status, code), self.body[:500]
        assert self.headers["content-type"] == "application/json"
        for word in words:
            assert word in self.json["error"]
        return True

    def is_invalid(self, *words):
        return self.is_error(400, "invalid_argument", *words)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def head(method, path, **headers):
    """A request up to its body. An underscore in a header's name is a hyphen."""
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in {"host": "localhost", **headers}.items()]
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def read_reply(link):
    with http.client.HTTPResponse(link) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


class Caller:
    """Calls the server at `port`."""

    host = "127.0.0.1"
    _headers = MappingProxyType({})

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"http://{self.address}"

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=120)

    def send(self, method, path, body=None, headers=None):
        connection = self.connect()
        try:
            connection.request(
                method, path, json.dumps(body) if isinstance(body, dict) else body, {**self._headers, **(headers or {})}
            )
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.send("POST", path, body, headers)

    def tensors(self, path, **arguments):
        """Post arrays as binary inputs, and the rest as parameters."""
        inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        parameters = {name: value for name, value in arguments.items() if name not in inputs}
        return self.post(path, *binary_request(inputs, parameters))

    def op(self, name, /, **arguments):
        return self.tensors(f"/v2/ops/{name}", **arguments)

    def infer(self, name, /, **arguments):
        return self.tensors(f"/v2/models/{name}/infer", **arguments)

    def pipeline(self, steps, outputs=None, parameters=None, headers=None, **inputs):
        document = {"steps": steps} | ({} if outputs is None else {"outputs": outputs})
        body, framing = binary_request(inputs, parameters, pipeline=document)
        return self.post("/v2/pipeline", body, framing | (headers or {}))

    def put(self, name, array, query="", headers=None):
        body, framing = binary_request({"any": array})
        return self.send("PUT", f"/v2/tensors/{name}{query}", body, framing | (headers or {}))

    def fetch(self, name):
        return self.get(f"/v2/tensors/{name}").out

    def delete(self, name, headers=None):
        return self.send("DELETE", f"/v2/tensors/{name}", None, headers)

    def metrics(self, headers=None):
        """Each sample, by its name and its labels' values, of which the kind and the name come first."""

        def in_order(labels):
            return [labels[name] for name in sorted(labels, key=lambda name: (name != "kind", name != "name"))]

        families = text_string_to_metric_families(self.get("/metrics", headers).body.decode())
        samples = [sample for family in families for sample in family.samples]
        return {(sample.name.removeprefix("opserve_"), *in_order(sample.labels)): sample.value for sample in samples}

    def wait_for(self, gauge, value):
        wait_until(lambda: self.metrics().get((gauge,)) == value)

    def socket(self, sent=b""):
        link = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        link.sendall(sent)
        return link


class InProcess(Caller):
    """A server on a thread, which starts far sooner. It is for tests that need no signal, log or process of its own."""

    def __init__(self, headers=None, **flags):
        self._headers = headers or {}
        self._errors = logging.handlers.BufferingHandler(1 << 30)
        self._errors.setLevel(logging.ERROR)
        self._stack = ExitStack()
        logging.getLogger().addHandler(self._errors)
        self._stack.callback(logging.getLogger().removeHandler, self._errors)
        self.client = self._stack.enter_context(opserve.testing.serve(**flags))
        self.port = urlsplit(self.client.url).port

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stack.close()
        assert not [(each.getMessage(), getattr(each, "frames", each.exc_text)) for each in self._errors.buffer]


class Server(Caller):
    """`opserve serve`, in a process of its own."""

    def __init__(self, *flags, command=OPSERVE, env=None, headers=None, started="listening on", **options):
        self._headers = headers or {}
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = {**os.environ, "OPSERVE_HTTP_PORT": "0", **(env or {})}
        self.process = subprocess.Popen(
            [*command, "serve", *map(str, flags)], stderr=self._log, env=environment, **options
        )
        deadline = time.monotonic() + 120
        while not (found := re.search(rf"{started} https?://\S+:(\d+)", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the server did not start: {self.log}")
            time.sleep(0.02)
        self.port = int(found[1])

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def grpc_address(self):
        return "127.0.0.1:" + re.search(r"gRPC is on \S+:(\d+)", self.log)[1]

    def memory(self, field="VmRSS"):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024

    def cpu_seconds(self):
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def children(self):
        found = []
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                found += [int(status.parent.name)] * (f"\nPPid:\t{self.process.pid}\n" in status.read_text())
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.kill()
        log = self.log
        self._log.close()
        _, traceback, rest = log.partition("Traceback")
        assert not traceback, rest[:5000]


def self_signed(folder):
    """Return the files of a new certificate for 127.0.0.1, and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def run_cli(*words, **options):
    return subprocess.run([*OPSERVE, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
