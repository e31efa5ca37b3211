"""Two processes train one embedding table that stays on the server, and it survives a restart."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from examples.local_server import local_server
from opserve_client import Client, Handle

ITEMS = 1000
WIDTH = 16
BAGS = 64
BAG_SIZE = 5
STEPS = 300
LEARNING_RATE = 0.1
TRUTH = np.random.default_rng(0).standard_normal((ITEMS, WIDTH), np.float32)


def errors(client: Client, table: Handle, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a random batch of bags, and how far the table's sum for each bag is from the true one."""
    bags = rng.integers(ITEMS, size=(BAGS, BAG_SIZE))
    sums = client.embedding_bag(table, bags.ravel(), offsets=np.arange(BAGS) * BAG_SIZE)
    return bags, sums - TRUTH[bags].sum(axis=1)


def train(url: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    with Client(url) as client:
        table = client.tensor("items")
        for _ in range(STEPS):
            bags, error = errors(client, table, rng)
            gradients = error.repeat(BAG_SIZE, axis=0)  # Each item of a bag gets the bag's error.
            client.scatter_nd_add_(table, bags.reshape(-1, 1), -LEARNING_RATE * gradients)


def loss(client: Client, table: Handle) -> float:
    _, error = errors(client, table, np.random.default_rng(99))
    return float(np.mean(error**2))


def main() -> None:
    with tempfile.TemporaryDirectory() as data:
        with local_server("--data", data) as server, Client(server.url) as client:
            table = client.full(shape=[ITEMS, WIDTH], value=0, datatype="FP32", out="items")
            before = loss(client, table)
            with ProcessPoolExecutor(2) as trainers:
                list(trainers.map(train, [server.url] * 2, [1, 2]))
            print(f"Loss: {before:.4g} -> {loss(client, table):.4g}")
            trained = table.numpy()
        with local_server("--data", data) as server, Client(server.url) as client:
            restored = client.tensor("items")
            if restored.numpy().tobytes() != trained.tobytes():
                raise SystemExit("the table changed across the restart")
            print(f"At version {restored.version}, the table is the same after a restart.")


if __name__ == "__main__":
    main()
