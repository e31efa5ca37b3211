"""The sentence model that the examples use, from Hugging Face, and some text for it."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from examples.local_server import LocalServer, local_server

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
IMPORT = f"opserve import {REPOSITORY} --models models --name minilm --pooling mean --max-length 256"

SENTENCES = [
    "The cat is asleep on the warm windowsill.",
    "Interest rates rose by half a point this quarter.",
    "Knead the dough, then let it rise for an hour.",
    "The striker scored twice in the second half.",
    "A comet will be visible just after sunset.",
    "The night train to the coast leaves from platform four.",
]
QUERIES = ["How do I bake bread?", "Who won the football match?", "Is borrowing money getting more expensive?"]


def import_minilm(folder: str) -> str:
    """Import the model, and return the models folder that this makes within `folder`."""
    subprocess.run([sys.executable, "-m", *IMPORT.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return f"{folder}/models"


@contextmanager
def serving_minilm() -> Iterator[LocalServer]:
    with tempfile.TemporaryDirectory() as folder, local_server("--models", import_minilm(folder)) as server:
        yield server
