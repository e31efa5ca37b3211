"""Runs every `sh` and `python` block of the docs, in order, against a real server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from opserve._cli import main
from opserve_kernels._catalogue import OPS
from tests.support import hub_folders, models
from tests.support.server import Server
from tools.generate import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|json)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE = re.compile(r"# (\S+\.py)\n")  # A block that starts with a file's name is saved before the server starts.


def run_block(command, code, folder, **variables):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, code + done.stdout + done.stderr
    # A comment that starts with "->" promises output.
    for promised in re.findall("# -> (.*)", code):
        assert promised in done.stdout, code + done.stdout


def prepare(folder, text):
    """Write the files that a page takes for granted. Tiny models stand in for the public ones."""
    models.scale(folder / "models" / "double.onnx", 2)
    (folder / "photo.jpg").write_bytes(hub_folders.image_file(Image.new("RGB", (40, 30), "green"), "JPEG"))
    for _, code in BLOCK.findall(text):
        if named := FILE.match(code):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(code)
    for source in (
        hub_folders.image_classifier(folder / "hub/resnet"),
        hub_folders.text_classifier(folder / "hub/reranker", ["relevance"]),
        hub_folders.encoder(folder / "hub/minilm"),
    ):
        if f'"{source.name}"' in text:
            main(["import", str(source), "--models", str(folder / "models")], standalone_mode=False)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
@pytest.mark.thorough
def test_examples_run(page, tmp_path):
    prepare(tmp_path, page.read_text())
    plug_ins = [f"--ops={file}" for file in tmp_path.glob("*_ops.py")]
    with Server("--models", tmp_path / "models", "--allow-code", *plug_ins) as server:
        earlier_python = ""
        for language, code in BLOCK.findall(page.read_text().replace(":8000", f":{server.port}")):
            if language == "python":  # A block may use the names of those before it.
                command = [sys.executable, "-c", earlier_python := earlier_python + code]
            elif language == "sh":
                command = ["bash", "-ec", 'curl() { command curl --fail-with-body -sS "$@"; }\n' + code]
            else:
                command = [sys.executable, "-c", "import json, sys; json.loads(sys.argv[1])", code]
            run_block(command, code, tmp_path, OPSERVE_URL=server.url)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_porting_table_gives_the_spelling_here_of_each_argument_that_differs():
    rows = re.findall(r"^\| Paddle.*? \| (.*) \| (.*) \|$", (ROOT / "docs/ops.md").read_text(), re.MULTILINE)
    for op, there, here in [("sum", "axis", "dims"), ("sum", "keepdim", "keep_dim"), ("gather", "index", "indices")]:
        assert here in OPS[op].argument_names
        assert any(f"`{there}`" in old and f"`{here}`" in new for old, new in rows)
