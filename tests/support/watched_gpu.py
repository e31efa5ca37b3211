"""The `opserve` command on an emulated GPU that logs its copies and waits, and that a test can make fail.

Its models follow a bad index without an error, as they do on CUDA.
"""

import os
import time
from pathlib import Path

import onnx
from onnx import helper

from opserve._cli import main
from opserve._models import onnx_file
from opserve_kernels._backends import CUDA
from tools.emulated_cuda.driver import EmulatedDriver, install


def log(*words):
    os.write(2, f"gpu {' '.join(map(str, words))}\n".encode())


def is_switched_on(name):
    return Path(os.environ.get("SWITCHES", "/nowhere"), name).exists()


class WatchedDriver(EmulatedDriver):
    def allocate(self, nbytes, is_lasting=False):
        if not is_lasting and is_switched_on("pool-is-full"):
            raise MemoryError("out of memory")
        return super().allocate(nbytes, is_lasting)

    def read(self, data, address):
        log("read", data.nbytes)
        super().read(data, address)

    def write(self, address, data):
        log("write", data.nbytes)
        super().write(address, data)

    def wait(self):
        log("wait")
        if is_switched_on("broken"):
            raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")

    def load(self, program):
        launcher = super().load(program)

        def launch(blocks, fields):
            if is_switched_on("broken") or is_switched_on(f"no-{program.kernel.partition('<')[0]}"):
                raise RuntimeError("out of memory" if not is_switched_on("broken") else "the launch failed")
            log("launch", program.kernel.partition("<")[0])
            launcher(blocks, fields)

        return launch


def search_together(searches, real=CUDA.search_together):
    log("pass", len(searches))
    while is_switched_on("hold"):
        time.sleep(0.005)
    real(searches)


def with_lenient_gathers(graph):
    nodes = []
    for at, node in enumerate(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                with_lenient_gathers(attribute.g)
        if node.op_type == "Gather":
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            wide, sizes, size, wrapped = (f"{node.output[0]}.{at}.{step}" for step in range(4))
            nodes += [
                helper.make_node("Cast", [node.input[1]], [wide], to=onnx.TensorProto.INT64),
                helper.make_node("Shape", [node.input[0]], [sizes], start=axis, end=axis + 1),
                helper.make_node("Squeeze", [sizes], [size]),
                helper.make_node("Mod", [wide, size], [wrapped]),
            ]
            node.input[1] = wrapped
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def open_session(model, *arguments, real=onnx_file.open_session, **options):
    if isinstance(model, str) and model.endswith(".ort"):
        return real(model, *arguments, **options)
    model = onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
    with_lenient_gathers(model.graph)
    return real(model.SerializeToString(), *arguments, **options)


if __name__ == "__main__":
    from opserve._server.warmup import Warmup

    install(WatchedDriver())
    CUDA.search_together = search_together
    onnx_file.open_session = open_session
    Warmup._run_through = lambda self, rehearsal, compiler: None  # Its launches would be logged among the test's.
    main()
