import pytest

from tests.support import models
from tests.support.cluster import Cluster
from tools.local_ray import LocalRay


@pytest.fixture(scope="session")
def ray():
    with LocalRay(nodes=2, cpus=6, memory_bytes=1 << 32) as running:
        yield running


@pytest.fixture(scope="session")
def cluster(ray, tmp_path_factory):
    with Cluster(ray, tmp_path_factory.mktemp("shards"), shards=3) as running:
        yield running


@pytest.fixture(scope="session")
def server(cluster, tmp_path_factory):
    """A front, in the place of the one server that the other tests have."""
    models.fill_folder(folder := tmp_path_factory.mktemp("models"))
    with cluster.front("--models", folder, "--grpc-port", 0) as front:
        yield front
