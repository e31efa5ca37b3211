"""What pipelines cost: python -m benchmarks.pipelines"""

from functools import partial

import numpy as np

from benchmarks.process import peak_extra_bytes, wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from opserve_client import Client

rng = np.random.default_rng(0)


def small_steps(client: Client) -> None:
    x = rng.standard_normal((32, 32), np.float32)
    order = rng.permutation(32)
    ids = np.arange(32) // 2
    lazy = client.lazy(x)
    rows = ((lazy * 2 + 1).gather(order) - lazy).transpose().segment_max(ids)
    ten = (rows > 0).logical_not().sum(dims=1).argmax()
    seconds = median_seconds({"one": partial(client.sum, x, dims=1), "ten": ten.numpy}, turn_seconds=2)
    print(
        f"On 4 KB, one op takes {seconds['one'] * 1e6:.0f} us, and a pipeline of ten {seconds['ten'] * 1e6:.0f} us:"
        f" {seconds['ten'] / seconds['one']:.2f}x"
    )


def fused_lookup(client: Client, pid: int) -> None:
    table = client.full(shape=[10**6, 128], value=1, datatype="FP32", out="table")
    rows = table.gather(rng.integers(10**6, size=500_000))
    bags = rows.segment_sum(np.arange(500_000) // 50)
    # A second reader of the rows keeps the pair from being fused.
    lookups = {"fused": bags.numpy, "unfused": partial(client.fetch, bags, rows.is_empty())}
    table.gather([0]).segment_sum([0]).numpy()  # This loads the kernels, so that their memory is not counted.
    extra = {name: peak_extra_bytes(pid, lookup) for name, lookup in lookups.items()}
    seconds = median_seconds(lookups)
    print(
        f"500,000 rows take {extra['fused'] / 1e6:.0f} MB fused and {extra['unfused'] / 1e6:.0f} MB unfused:"
        f" {extra['fused'] / extra['unfused']:.3f}x, in {seconds['fused'] / seconds['unfused']:.2f}x the time"
    )


def main() -> None:
    with local_server() as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        small_steps(client)
        fused_lookup(client, server.pid)


if __name__ == "__main__":
    main()
