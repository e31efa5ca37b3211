"""What resident tensors cost: python -m benchmarks.store. It needs about 6 GB of memory, and of disk."""

import tempfile
from functools import partial

import numpy as np

from benchmarks.process import peak_extra_bytes, wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from opserve_client import Client, Handle

WIDTH = 64
UPDATED_ROWS = 1000


def durable_updates(client: Client) -> None:
    rng = np.random.default_rng(0)
    updates = rng.standard_normal((UPDATED_ROWS, WIDTH), np.float32)

    def update(table: Handle) -> None:
        client.scatter_nd_add_(table, rng.integers(table.shape[0], size=(UPDATED_ROWS, 1)), updates)

    tables = [client.full(shape=[rows, WIDTH], value=0, datatype="FP32", out=f"t{rows}") for rows in (10**6, 10**7)]
    runs = {table.name: partial(update, table) for table in tables}
    small, large = median_seconds(runs, turn_seconds=2).values()
    print(
        f"A durable update of {UPDATED_ROWS} rows: {small * 1e3:.2f} ms on 1 million rows,"
        f" {large * 1e3:.2f} ms on 10 million: {large / small:.2f}x"
    )
    for table in tables:
        table.delete()


def transfers(client: Client, pid: int) -> None:
    table = np.ones((2 * 10**9 // (4 * WIDTH), WIDTH), np.float32)
    upload = peak_extra_bytes(pid, lambda: client.put("large", table))
    download = peak_extra_bytes(pid, client.tensor("large").numpy)
    print(f"Uploading 2 GB peaks at {upload / table.nbytes:.3f}x its size above the idle server")
    print(f"Downloading it peaks at a further {download / table.nbytes:.3f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as data, local_server("--data", data) as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        durable_updates(client)
        transfers(client, server.pid)


if __name__ == "__main__":
    main()
