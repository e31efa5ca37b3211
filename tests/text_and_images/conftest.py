import pytest
from click.testing import CliRunner

from opserve._cli import main
from opserve_client import Client
from tests.support import hub_folders
from tests.support.server import InProcess

ANIMALS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnü"]


@pytest.fixture(scope="session")
def import_model():
    return lambda source, models, *flags: CliRunner().invoke(
        main, ["import", *map(str, (source, "--models", models, *flags))]
    )


@pytest.fixture(scope="session")
def imported(tmp_path_factory, import_model):
    """A server of one imported model for each task and pooling, each named as its folder was."""
    hub, models = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("models")
    for source in (
        hub_folders.encoder(hub / "mean", save_as_external_data=True, location="weights.bin", size_threshold=100),
        hub_folders.encoder(hub / "cls", "cls_token"),
        hub_folders.encoder(hub / "last", "lasttoken"),
        hub_folders.text_classifier(hub / "ranker", ["LABEL_0"]),
        hub_folders.text_classifier(hub / "animals", ANIMALS),
        hub_folders.text_classifier(hub / "tags", ["a", "b"], problem_type="multi_label_classification"),
        hub_folders.image_classifier(hub / "colours", size=8, crop_pct=0.8, resample=3),
    ):
        done = import_model(source, models)
        assert done.exit_code == 0, done.output
    with InProcess(models=models, strict_readiness=True) as server:
        assert server.get("/v2/health/ready").status == 200
        yield server


@pytest.fixture
def client(imported):
    with Client(imported.url) as client:
        yield client
