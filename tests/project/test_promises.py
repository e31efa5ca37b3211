"""What has been released keeps working, and what users stored with it keeps opening."""

import hashlib
import inspect
import re
import shutil
from pathlib import Path

import numpy as np

import opserve_client
import opserve_kernels
from opserve._cli import main
from tests.support import models
from tests.support.server import Server
from tools.generate import ROOT

RELEASED = Path(__file__).with_name("released.txt")
# A fixture is never rewritten. A new format gets a new one, and a line here.
FIXTURES = {
    "tests/tensors/format_1": "3219e29c02228ea8",
    "tests/tensors/format_2": "8ea2642d8e7fc009",
    "tests/tables/format_3": "80ade4e57b0c4268",
    "tests/cluster/format_1": "22f82ee7e88a2ac7",
    "tests/pipelines/format_1": "73b1239227e69ac0",
}


def call_facts(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    yield from (f"{name} takes {each} at position {at}" for at, each in enumerate(positional))
    for each in parameters:
        if each.default is not each.empty:
            yield f"{name} takes {each.name}={each.default!r}"
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {each.replace(annotation=each.empty)}"
    required = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name} needs only ({', '.join(required)})"


def python_facts():
    methods_seen = set()  # The clients share their op methods, and so do the handles.
    for package in (opserve_client, opserve_kernels):
        for name in sorted(package.__all__, key=lambda name: name.startswith("Async")):
            value, label = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                yield from call_facts(label, value)
            elif issubclass(value, Exception):
                yield f"{label} has the code {getattr(value, 'code', None)}"
                yield from (f"{label} is a {base.__name__}" for base in value.__mro__[1:-3])
            else:
                for member, found in inspect.getmembers(value):
                    is_method = inspect.isfunction(found) and not (member.startswith("__") and member != "__init__")
                    is_operator = member.endswith("__") and inspect.isfunction(found) and "state" not in member
                    if member.startswith("_") and not is_operator:
                        continue
                    yield f"{name} has {'async ' * inspect.iscoroutinefunction(found)}{member}"
                    if is_method and found not in methods_seen and not (member == "__init__" and "Handle" in name):
                        methods_seen.add(found)
                        yield from call_facts(f"{name}.{member}", found)


def command_facts():
    nested = {f"cluster {name}": command for name, command in main.commands["cluster"].commands.items()}
    for name, command in (main.commands | nested).items():
        for parameter in command.params:
            yield from (f"opserve {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
            if parameter.envvar:
                yield f"opserve {name} reads {parameter.envvar}"


def server_facts(server):
    for op in server.get("/v2/ops").json["ops"]:
        label = f"op {op['name']}"
        yield from (f"{label} gives {output}" for output in op["outputs"])
        yield from (f"{label} takes {each['name']}={each['default']}" for each in op["parameters"])
        for at, tensor in enumerate(op["tensors"]):
            yield f"{label} takes {tensor['name']} at position {at}, as {' '.join(tensor['datatypes'])}"
    for path, methods in server.get("/openapi.json").json["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    yield from (f"route GET {path}" for path in ("/docs", "/openapi.json") if server.get(path).status == 200)
    server.get("/nothing")
    yield from (f"metric {name}" for name, *_ in server.metrics() if not name.startswith("process_"))


def is_widened(released, offered):
    """Whether a fact has given way to one that asks less of a program: fewer arguments, or more datatypes."""
    for words, covers in ((" needs only ", set.issuperset), (", as ", set.issubset)):
        subject, found, old = released.partition(words)
        for new in (
            each.removeprefix(subject + words) for each in offered if found and each.startswith(subject + words)
        ):
            return covers(*(set(re.findall(r"\w+", each)) for each in (old, new)))
    return False


def test_the_list_of_what_is_released_may_only_grow(server):
    offered, released = (
        {*python_facts(), *command_facts(), *server_facts(server)},
        set(RELEASED.read_text().splitlines()),
    )
    broken = sorted(fact for fact in released - offered if not is_widened(fact, offered))
    assert broken == [], "These are released, so programs rely on them."
    assert not offered - released, "Add these lines to released.txt:\n" + "\n".join(sorted(offered - released))


def test_no_fixture_of_a_stored_format_has_changed():
    def digest(folder):
        files = sorted(path for path in (ROOT / folder).rglob("*") if path.is_file())
        return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()[:16]

    assert {folder: digest(folder) for folder in FIXTURES} == FIXTURES


def test_saved_pipelines_of_format_1_run(tmp_path):
    """The data folder's fixture is opened in tests/tensors/test_durability.py."""
    shutil.copytree(ROOT / "tests/pipelines/format_1", tmp_path, dirs_exist_ok=True)
    models.scale(tmp_path / "double.onnx", 2)
    with Server("--models", tmp_path, "--strict-readiness") as server:
        server.put("table", np.float32([[1, 0], [0, 2], [3, 3]]))
        assert server.get("/v2/health/ready").status == 200
        outputs = server.infer("nearest", query=np.float32([-1, 1])).outputs
        assert {name: each.tolist() for name, each in outputs.items()} == {"values": [4.5, 0.5], "indices": [1, 2]}
        assert server.infer("typed", query=np.float32([-1, 1])).outputs["best"].tolist() == [[0, 2], [3, 3]]
        assert server.fetch("found").tolist() == [[0, 2], [3, 3]]
