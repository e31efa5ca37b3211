"""Fronts and shards on a real Ray cluster."""

import os
import signal
import uuid

from tests.support.server import Server, run_cli, wait_until


class Cluster:
    """Shards under a name of their own, which end with the `with` block."""

    def __init__(self, ray, folder, shards=2, memory_bytes=1 << 28):
        self.ray, self.folder, self.name, self.shards = ray, folder, uuid.uuid4().hex, shards
        self._memory_bytes = memory_bytes

    def flags(self, *others):
        own = "--shards", self.shards, "--shard-data", self.folder, "--shard-memory-bytes", self._memory_bytes
        return "--ray", self.ray.address, "--cluster-name", self.name, *own, *others

    def front(self, *flags, **options):
        return Server(*self.flags(*flags), env=self.ray.environment, **options)

    def run(self, *words):
        return run_cli(*words, env=os.environ | self.ray.environment | {"OPSERVE_HTTP_PORT": "0"})

    def stop(self):
        return self.run("cluster", "stop", "--ray", self.ray.address, "--cluster-name", self.name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


def shards_of(front):
    return front.get("/v2/cluster").json["shards"]


def wait_until_ready(front):
    wait_until(lambda: {shard["state"] for shard in shards_of(front)} == {"ready"})
    return shards_of(front)


def kill_shard(front, number):
    os.kill(wait_until_ready(front)[number]["pid"], signal.SIGKILL)


def home_of(key, count):
    """The shard of a key, by SplitMix64 in plain integers."""
    z = (key + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) % count


def keys_of(shard, count, many):
    return [key for key in range(many * count * 4 + 64) if home_of(key, count) == shard][:many]
