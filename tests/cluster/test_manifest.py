"""Starts a front as the KubeRay manifest would. No Kubernetes reads it here."""

import yaml

from tests.support.cluster import Cluster, shards_of
from tests.support.server import Server
from tools.generate import ROOT


def test_its_front_starts_and_its_nodes_hold_the_shards_with_one_to_spare(ray, tmp_path):
    manifest = next(yaml.safe_load_all((ROOT / "docker/kuberay.yaml").read_text()))
    nodes, fronts = manifest["spec"]["workerGroupSpecs"]
    _, container = fronts["template"]["spec"]["containers"]
    flags, offered = dict(flag.partition("=")[::2] for flag in container["args"][1:]), nodes["rayStartParams"]
    on_each = min(int(offered["num-cpus"]), int(offered["memory"]) // int(flags["--shard-memory-bytes"]))
    assert on_each * (nodes["replicas"] - 1) >= int(flags["--shards"])

    with Cluster(ray, tmp_path, shards=1) as cluster:
        here = *cluster.flags()[2:], "--grpc-port=0"  # The manifest's own --ray stays.
        with Server(*container["args"][1:], *here, env=ray.environment) as front:
            probes = [probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")]
            assert {front.get(path).status for path in probes} == {200}
            assert [shard["state"] for shard in shards_of(front)] == ["ready"]
