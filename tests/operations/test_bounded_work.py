"""A small request cannot cost much, work stops when its caller leaves, and a full server can be emptied."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from PIL import Image
from tritonclient.grpc import service_pb2, service_pb2_grpc

from opserve_kernels import TooLargeError, call
from opserve_kernels._api import this_thread
from opserve_kernels._native import matmul
from tests.support.hub_folders import image_file
from tests.support.server import OPSERVE, Server, head, wait_until
from tests.support.tables import Remote
from tests.text_and_images.test_images import blank_png

PNG = image_file(Image.new("RGB", (4, 4)))


def test_images_past_the_limits_are_refused_from_their_headers():
    for op, options in (("decode_image", {"size": 8}), ("decode_image", {}), ("image_size", {})):
        with pytest.raises(TooLargeError, match="pixels in all"):
            call(op, x=[blank_png(8192, 8192)] * 100, **options)
    with pytest.raises(TooLargeError, match="pixels in all"):
        call("decode_image", x=[blank_png(2000, 1)] * 100, size=100, fit="crop")
    jpeg = image_file(Image.new("RGB", (64, 64)), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(TooLargeError, match="more scans"):
        call("decode_image", x=[jpeg[:-2] + last_scan * 10_000 + jpeg[-2:]], size=8)


def test_a_thin_picture_is_counted_by_its_rows(monkeypatch):
    def refuse_much(nbytes):
        if nbytes > 704 << 20:  # This is what decoding it takes.
            raise TooLargeError("counted")

    monkeypatch.setattr(this_thread.caller, "charge", refuse_much)
    with pytest.raises(TooLargeError, match="counted"):
        call("decode_image", x=[blank_png(1, 1 << 24)], size=8)


def test_bags_cannot_read_without_bound():
    with pytest.raises(TooLargeError, match="indices times rows"):
        call("embedding_bag", x=np.zeros((1, 1 << 20), np.float32), indices=np.zeros((1, 1 << 17), np.int32))


class LeftError(Exception):
    pass


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("decode_image", {"x": [PNG] * 9, "size": 2}),
        ("resize", {"x": np.ones((9, 2, 2, 1)), "size": 3}),
        ("matmul", {"x": np.ones((90, 50)), "y": np.ones((50, 90))}),
        ("matmul", {"x": np.ones((2000, 1500), np.float16), "y": np.ones((1500, 2000), np.float16)}),
        ("nearest", {"x": np.ones((9, 4), np.float32), "queries": np.ones((2000, 4)), "k": 1}),
    ],
)
def test_long_kernels_ask_again_and_again_whether_they_are_wanted(op, arguments, monkeypatch):
    asked = []

    def leave_at_the_third():
        asked.append(op)
        if len(asked) == 3:
            raise LeftError

    monkeypatch.setattr(matmul, "_FLOAT_PRODUCTS_AT_ONCE", 5000)
    monkeypatch.setattr(this_thread.caller, "check_present", leave_at_the_third)
    with pytest.raises(LeftError):
        call(op, **arguments)


@pytest.mark.parametrize("shapes", [[(37, 9), (9, 41)], [(300, 9), (9,)], [(9,), (9, 300)], [(3, 1, 20, 9), (4, 9, 7)]])
def test_a_product_in_tiles_is_the_whole_product(shapes, monkeypatch):
    x, y = (np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    monkeypatch.setattr(matmul, "_FLOAT_PRODUCTS_AT_ONCE", 500)
    np.testing.assert_array_equal(call("matmul", x=x, y=y), x @ y, strict=True)


@pytest.mark.thorough
def test_decoding_stops_when_its_caller_leaves():
    part = b'--e\r\nContent-Disposition: form-data; name="x"; filename="f"\r\n\r\n%s\r\n'
    body = part % image_file(Image.new("1", (4096, 4096))) * 60 + b"--e--\r\n"
    with Server() as server:
        with server.socket(head("POST", "/v2/ops/decode_image?size=8", content_length=len(body)) + body):
            wait_until(lambda: server.metrics()["memory_request_bytes",] > 1 << 26)
        server.wait_for("requests_in_flight", 0)
        assert server.metrics()["errors_total", "op", "decode_image", "disconnected"] == 1


def test_a_full_budget_can_be_read_and_emptied():
    with Server("--max-memory-bytes", 1 << 24) as server:
        table, count = Remote(server, "t", {"v": {"datatype": "FP32", "shape": [2048]}}), 0
        for step in (256, 16, 1):
            while table.verb("upsert", {"v": 1}, keys=np.arange(count, count + step)).status == 200:
                count += step
        assert count > 1900
        assert table.verb("lookup", keys=np.array([5])).outputs["columns.v"].sum() == 2048
        for first in range(0, 1500, 500):
            assert table.verb("delete", keys=np.arange(first, first + 500)).status == 200
        assert server.put("other", np.zeros(1 << 20)).status == 200
        assert server.delete("other").status == 200
        assert table.verb("upsert", keys=np.arange(1000)).status == 200
        sums = table.verb("lookup", keys=np.arange(900, count, 200), missing="zero").outputs["columns.v"].sum(1)
        assert sums.tolist() == [2048 * (key >= 1500) for key in range(900, count, 200)]


@pytest.mark.thorough
def test_a_full_disk_takes_deletes_of_rows_and_then_a_drop(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=6m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    with Server("--data", tmp_path / "data", command=[*mounted, *OPSERVE]) as server:
        disk = Path(f"/proc/{server.process.pid}/root{tmp_path}")
        table = Remote(server, "t", {"n": {"datatype": "INT64"}})
        assert table.verb("upsert", keys=np.arange(1000)).status == 200
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(6 << 20))
        assert table.verb("upsert", keys=np.arange(2000)).is_error(507, "storage_full")
        for key in range(400):
            assert table.verb("delete", None, {"Idempotency-Key": str(key)}, keys=np.array([key])).status == 200
        copy = shutil.copytree(disk / "data", tmp_path / "copy")
        while table.verb("delete", keys=np.arange(10**6, 10**6 + 4000)).status == 200:
            pass
        assert server.send("DELETE", table.path).status == 200
    with Server("--data", copy) as server:
        assert sorted(Remote(server, "t").contents()) == list(range(400, 1000))


def grpc_request(model, count, **parameters):
    entry = {"name": "x", "datatype": "FP32", "shape": [count]}
    named = {name: {"string_param": value} for name, value in parameters.items()}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[entry], raw_input_contents=[bytes(4 * count)], parameters=named
    )


def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.mark.thorough
def test_a_stream_that_reads_nothing_is_cut_off():
    release = threading.Event()

    def requests():
        yield from [grpc_request("ops.abs", 1 << 20)] * 40
        release.wait()

    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with (
        Server("--grpc-port=0", "--stall-seconds=1", "--max-memory-bytes=200000000") as server,
        grpc.insecure_channel(server.grpc_address, options) as channel,
    ):
        replies = stub(channel).ModelStreamInfer(requests(), timeout=100)
        try:
            wait_until(lambda: server.metrics()["memory_request_bytes",] > 50 << 20)
            server.wait_for("memory_request_bytes", 0)
            with pytest.raises(grpc.RpcError, match="stall-seconds"):
                list(replies)
        finally:
            release.set()


@pytest.mark.thorough
@pytest.mark.parametrize("is_streamed", [False, True])
def test_many_large_messages_are_not_all_held_at_once(is_streamed):
    request = grpc_request("ops.is_empty", 7_500_000).SerializeToString()

    def send(_):
        method = "/inference.GRPCInferenceService/Model"
        with grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            try:
                if is_streamed:
                    return bool(list(channel.stream_stream(f"{method}StreamInfer")(iter([request]))))
                return bool(channel.unary_unary(f"{method}Infer")(request))
            except grpc.RpcError as error:
                return error.code() == grpc.StatusCode.UNAVAILABLE

    flags = "--grpc-port=0", f"--max-memory-bytes={64 << 20}", "--stall-seconds=3000"  # No turn then runs out.
    with Server(*flags) as server, ThreadPoolExecutor(48) as callers:
        assert send(0)
        before = server.memory("VmHWM")
        assert all(callers.map(send, range(48)))
        assert server.memory("VmHWM") - before < 12 * len(request)


def test_a_streams_writes_are_made_in_order():
    """A large write takes far longer than what follows it."""
    requests = []
    for count in (1 << 21, 1, 1 << 21, 2):
        read = service_pb2.ModelInferRequest(model_name="ops.shape_of", parameters={"x": {"string_param": "@t"}})
        requests += [grpc_request("ops.abs", count, out="@t"), read]
    with Server("--grpc-port=0") as server, grpc.insecure_channel(server.grpc_address) as channel:
        replies = list(stub(channel).ModelStreamInfer(iter(requests)))
        sizes = [np.frombuffer(reply.infer_response.raw_output_contents[0], np.int64)[0] for reply in replies[1::2]]
        assert (sizes, server.fetch("t").size) == ([1 << 21, 1, 1 << 21, 2], 2)
