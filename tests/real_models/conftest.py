import pytest
from click.testing import CliRunner

from opserve._cli import main
from tests.support.server import InProcess


@pytest.fixture
def run_import(tmp_path):
    def run(source, *flags):
        return CliRunner().invoke(
            main, ["import", str(source), "--models", str(tmp_path / "models"), "--name", "m", *flags]
        )

    return run


@pytest.fixture
def serve(tmp_path, run_import):
    """Import a model as "m", and start a server of it, whose `said` is the command's output."""

    def start(source, *flags):
        done = run_import(source, *flags)
        assert done.exit_code == 0, (done.output, done.exception)
        print(done.output)
        server = InProcess(models=tmp_path / "models")
        server.said = done.output
        reasons = [row["reason"] for row in server.client.list_models() if row["reason"]]
        if reasons:
            with server:
                pytest.fail(f"An import must be served, and its requests merged: {reasons}")
        return server

    return start


@pytest.fixture
def refusal(tmp_path, run_import):
    def import_in_vain(source, *flags):
        done = run_import(source, *flags)
        assert (done.exit_code, [*tmp_path.glob("models/*")]) == (1, []), done.output
        assert isinstance(done.exception, SystemExit)
        return done.output

    return import_in_vain
