"""The rules that hold the repository together."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools.generate import ROOT, generated


def imports(folder):
    nodes = [node for file in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert modules
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", {"opserve", "opserve_client", "http", "httptools"}),
        ("clients/python", {"opserve", "opserve_kernels", "numba", "onnxruntime"}),
        ("service", {"onnxruntime", "pickle"}),
        *(
            (folder, {"httptools", "grpc", "ray"} - {folder.name[1:]})
            for folder in sorted(ROOT.glob("service/opserve/_*/"))
            if folder.name not in ("_http", "_grpc", "__pycache__")
        ),
    ],
    ids=lambda value: Path(value).name if isinstance(value, str | Path) else "",
)
def test_layers_import_one_way(folder, forbidden):
    assert not imports(folder) & forbidden


@pytest.mark.parametrize(
    ("project", "folders"), [(".", ["kernels", "service"]), ("clients/python", ["clients/python"])]
)
def test_what_is_imported_is_declared(project, folders):
    declaration = tomllib.loads((ROOT / project / "pyproject.toml").read_text())["project"]
    extras = (each for name, each in declaration.get("optional-dependencies", {}).items() if name != "dev")
    dependencies = [*declaration["dependencies"], *(each for extra in extras for each in extra)]
    names = (Requirement(each).name.replace("-", "_") for each in dependencies)
    declared = {
        {"cupy_cuda13x": "cupy", "grpcio": "grpc", "pillow": "PIL", "protobuf": "google"}.get(name, name)
        for name in names
    }
    imported = {name for folder in folders for name in imports(folder) if not name.startswith("opserve")}
    assert imported - sys.stdlib_module_names <= declared


def test_generated_files_are_current():
    stale = [path.name for path, content in generated().items() if path.read_text() != content]
    assert not stale, "run `make generate`"


def test_both_distributions_have_one_version():
    projects = [tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "clients/python")]
    assert projects[0]["project"]["version"] == projects[1]["project"]["version"]
