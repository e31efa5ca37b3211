"""Mixed requests, to see that memory, threads and files stay level: python -m tests.operations.soak SECONDS"""

import gzip
import itertools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from opserve_client import Client
from tests.support import models
from tests.support.server import Server, head, json_tensor, npy

CALLERS, PERIODS = 6, 10
TABLE = np.ones((20_000, 64), np.float32)


def one_request(server, client, name, rng):
    x = np.ones(int(10 ** rng.uniform(1, 6.5)), np.float32)
    ids, table = np.arange(min(x.size, 5000)), client.tensor("table")
    match rng.randrange(12):
        case 0 | 1:
            assert client.sum(x, backend=rng.choice(["native", "ort-cpu"])) == x.size
        case 2:
            assert client.greater_than(x, 0).all()
        case 3:
            assert client.infer("double", {"x": x})["y"][-1] == 2
        case 4:
            assert table.gather(ids).segment_sum(ids // 10).sum().numpy() == ids.size * 64
        case 5:
            own = client.put(name, x)
            client.scatter_nd_add_(own, [[0]], [1])
            assert own.numpy()[0] == 2
            own.delete()
        case 6:
            client.scatter_nd_update_(table, ids[:99, None], TABLE[: ids[:99].size])
        case 7:
            assert server.post("/v2/ops/max", {"inputs": [json_tensor("x", x[:9999].tolist())]}).out == 1
        case 8:
            assert server.post("/v2/ops/min", gzip.compress(npy(x), 1), {"Content-Encoding": "gzip"}).out == 1
        case 9:
            assert (
                server.post(rng.choice(["/v2/ops/sum?dims=9", f"/v2/models/{rng.random()}/infer"]), npy(x)).status < 500
            )
        case 10:  # Callers that leave halfway.
            server.socket(head("PUT", "/v2/tensors/half", content_length=2 * x.nbytes) + x.tobytes()).close()
            server.socket(head("GET", "/v2/tensors/table")).close()
        case _:
            client.load_model("double")
            server.metrics()


def soak(seconds):
    """For each period: the requests so far, and the medians of the server's megabytes, threads and open files."""
    ends, served, periods = time.monotonic() + seconds, itertools.count(), []

    def keep_calling(number):
        rng = random.Random(number)
        with Client(server.url) as client:
            while time.monotonic() < ends:
                one_request(server, client, f"own{number}", rng)
                next(served)

    def sample():
        time.sleep(seconds / PERIODS / 50)
        counts = (len(list(Path(f"/proc/{server.process.pid}/{kind}").iterdir())) for kind in ("task", "fd"))
        return server.memory() / 1e6, *counts

    with tempfile.TemporaryDirectory() as folder:
        models.scale(Path(folder, "models/double.onnx"), 2)
        flags = "--models", f"{folder}/models", "--data", f"{folder}/data", "--max-memory-bytes", 1 << 30
        with Server(*flags) as server, ThreadPoolExecutor(CALLERS) as threads:
            assert server.put("table", TABLE).status == 200
            callers = [threads.submit(keep_calling, number) for number in range(CALLERS)]
            for _ in range(PERIODS):
                periods.append(np.median([sample() for _ in range(50)], axis=0))
                print(
                    "{:>8} rounds {:6.0f} MB {:4.0f} threads {:4.0f} files".format(next(served), *periods[-1]),
                    flush=True,
                )
            for caller in callers:
                caller.result()
            server.wait_for("memory_used_bytes", TABLE.nbytes)
    return np.array(periods)


if __name__ == "__main__":
    periods = soak(float(sys.argv[1]))
    # The first periods compile kernels and fill caches.
    early, late = periods[3:6].max(axis=0), periods[-3:].mean(axis=0)
    is_level = (late <= early * [1.05, 1, 1] + [0, 2, 4]).all()
    print("level" if is_level else "growing")
    sys.exit(not is_level)
