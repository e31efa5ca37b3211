"""The rules that hold the repository together."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools.generate import ROOT, generated


def imports_of(files):
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {module.partition(".")[0] for module in modules}


def imports(folder):
    found = imports_of((ROOT / folder).rglob("*.py"))
    assert found
    return found


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", {"opserve", "opserve_client", "http", "httptools"}),
        ("clients/python", {"opserve", "opserve_kernels", "numba", "onnxruntime"}),
        ("service", {"onnxruntime", "pickle"}),
    ],
    ids=lambda value: Path(value).name if isinstance(value, str | Path) else "",
)
def test_layers_import_one_way(folder, forbidden):
    assert not imports(folder) & forbidden


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("fastapi", ["_api"]),
        ("uvicorn", ["_api"]),
        ("httptools", ["_api", "_cli/bench/load.py"]),
        ("grpc", ["_api/grpc"]),
        ("faiss", ["_tables/index/faiss_index.py"]),
        ("pyarrow", ["_cli/table_files"]),
        ("ray", ["_cli/shard.py", "_tables/cluster/membership.py"]),
    ],
)
def test_a_library_stays_in_its_place(library, homes):
    service = ROOT / "service/opserve"
    users = [file for file in service.rglob("*.py") if library in imports_of([file])]
    assert users
    assert [file for file in users if not any(file.is_relative_to(service / home) for home in homes)] == []


@pytest.mark.parametrize(
    ("project", "folders"), [(".", ["kernels", "service"]), ("clients/python", ["clients/python"])]
)
def test_what_is_imported_is_declared(project, folders):
    declaration = tomllib.loads((ROOT / project / "pyproject.toml").read_text())["project"]
    extras = (each for name, each in declaration.get("optional-dependencies", {}).items() if name != "dev")
    dependencies = [*declaration["dependencies"], *(each for extra in extras for each in extra)]
    names = (Requirement(each).name.replace("-", "_") for each in dependencies)
    modules = {"cupy_cuda13x": "cupy", "faiss_cpu": "faiss", "grpcio": "grpc", "pillow": "PIL", "protobuf": "google"}
    modules["opentelemetry_sdk"] = "opentelemetry"
    declared = {modules.get(name, name) for name in names}
    imported = {name for folder in folders for name in imports(folder) if not name.startswith("opserve")}
    assert imported - sys.stdlib_module_names <= declared


def test_generated_files_are_current():
    stale = [path.name for path, content in generated().items() if path.read_text() != content]
    assert not stale, "run `make generate`"


def test_both_distributions_have_one_version():
    projects = [tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "clients/python")]
    assert projects[0]["project"]["version"] == projects[1]["project"]["version"]
