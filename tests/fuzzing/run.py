"""Seeded fuzzing of the decoders, through a real server: python -m tests.fuzzing.run COUNT [SEED]"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from tests.fuzzing import http_inputs, triton_inputs
from tests.support import hub_folders, models
from tests.support.documents import DocumentModel
from tests.support.server import Server, npy, run_cli
from tests.support.tables import docs_table
from tests.triton import test_configs

# A timeout of a few microseconds is rightly missed.
GRPC_REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED", "ABORTED", "DEADLINE_EXCEEDED"}


class Target:
    """Each method sends one input. It returns "taken", "refused", or else the reply that was wrong."""

    def __init__(self, server, channel, folder):
        self._connection, self._channel, self._folder = server.connect(), channel, folder

    def _send(self, method, path, body=None, headers=None):
        self._connection.request(method, path, body, headers or {})
        with self._connection.getresponse() as response:
            status, reply = response.status, response.read()
        if status == 200:
            return "taken"
        members = {"error"} if path.startswith("/v1/") else {"error", "code"}
        return reply if status in (500, 503) or set(json.loads(reply)) != members else "refused"

    def http(self, rng, request):
        path, body, headers = request
        headers["Accept"] = rng.choice(["*/*", "*/*", "application/json", "application/x-npy"])
        return self._send(
            "PUT" if path.startswith(("/v2/tensors/", "/v2/tables/made")) else "POST", path, body, headers
        )

    def grpc(self, rng, request):
        method, data = request
        try:
            [reply] = self._channel.unary_stream(f"/inference.GRPCInferenceService/{method}")(data, timeout=120)
        except grpc.RpcError as error:
            return "refused" if error.code().name in GRPC_REFUSALS else error
        failed = method == "ModelStreamInfer" and service_pb2.ModelStreamInferResponse.FromString(reply).error_message
        return "refused" if failed else "taken"  # A bug within a stream shows as a traceback in the server's log.

    def config(self, rng, text):
        name = "chain" if b"ensemble_scheduling" in text else "net"
        (self._folder / name / "config.pbtxt").write_bytes(text)
        outcomes = [self._send("POST", f"/v2/repository/models/{name}/load")]
        outcomes += [self._send("GET", f"/v2/models/{name}{path}") for path in ("", "/config")]
        outcomes.append(self.grpc(rng, ("ModelConfig", service_pb2.ModelConfigRequest(name=name).SerializeToString())))
        x = np.ones(rng.choice([(2,), (1, 2), (2, 1, 1)]), np.float32)
        outcomes.append(self._send("POST", f"/v2/models/{name}/infer", npy(x)))
        return next((each for each in outcomes if each not in ("taken", "refused")), outcomes[0])

    def close(self):
        self._connection.close()


MAKERS = [
    *((make, Target.http) for make in http_inputs.MAKERS),
    *((make, Target.grpc) for make in (triton_inputs.grpc_infer,) * 3 + (triton_inputs.grpc_control,)),
    (triton_inputs.config, Target.config),
]


def fill(folder):
    models.fill_folder(folder)
    np.save(folder / "table.npy", http_inputs.X)
    test_configs.linear(folder / "net", "")
    (folder / "chain").mkdir()
    (folder / "chain" / "labels.txt").write_text("a\n")
    with tempfile.TemporaryDirectory() as hub:
        for source in (
            hub_folders.encoder(Path(hub, "embedder")),
            hub_folders.text_classifier(Path(hub, "ranker"), ["score"]),
            hub_folders.image_classifier(Path(hub, "colours")),
        ):
            assert run_cli("import", source, "--models", folder).returncode == 0


def fuzz(count, seed=0):
    """Count the outcomes by kind of input, and list the inputs that were answered wrongly. A crash raises."""
    outcomes, faults = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        server = Server("--models", folder, "--max-memory-bytes", 1 << 26, "--grpc-port", 0)
        with server, grpc.insecure_channel(server.grpc_address) as channel:
            docs_table(server, "docs")
            DocumentModel(0).create(server, "texts")
            target = Target(server, channel, Path(folder))
            for number in range(count):
                rng = random.Random(f"{seed} {number}")
                make, send = rng.choice(MAKERS)
                if (outcome := send(target, rng, made := make(rng))) in ("taken", "refused"):
                    outcomes[make.__name__, outcome] += 1
                else:
                    faults.append((number, repr(made)[:900], outcome))
            target.close()
            server.wait_for("memory_request_bytes", 0)
            if faults:
                print(*faults[:20], sep="\n")
    return outcomes, faults


if __name__ == "__main__":
    outcomes, faults = fuzz(*map(int, sys.argv[1:]))
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind:<14}{outcome:<8}{count:>7}")
    print(f"{outcomes.total() + len(faults)} inputs, {len(faults)} faults")
    sys.exit(bool(faults))
