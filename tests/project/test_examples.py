import re
import subprocess
import sys

import pytest

from tools.generate import ROOT


def output_of(example):
    done = subprocess.run([sys.executable, "-m", f"examples.{example}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.download
@pytest.mark.usefixtures("minilm_is_at_hand")
@pytest.mark.thorough
def test_nearest_sentence():
    output = output_of("nearest_sentence")
    commands = re.findall(r"^\$ opserve .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert output.splitlines()[:2] == commands
    assert '384 numbers for "Hello"' in output
    assert "native and ort-cpu agree" in output
    for pair in ("bread? -> Knead", "match? -> The striker", "expensive? -> Interest rates"):
        assert pair in output


def test_class_map():
    assert float(re.search(r"([\d.]+)% of the pixels", output_of("class_map"))[1]) > 95


@pytest.mark.thorough
def test_train_table():
    output = output_of("train_table")
    before, after = map(float, re.search(r"Loss: (\S+) -> (\S+)", output).groups())
    assert after < before / 10
    assert "the same after a restart" in output


@pytest.mark.thorough
def test_read_page():
    assert "The night train leaves from platform four." in output_of("read_page").splitlines()
