"""Writes small Python models."""

import json
import textwrap

VECTOR = '("FP32", [-1])'


def write_model(
    folder, body, arguments="x", inputs=f'{{"x": {VECTOR}}}', outputs=f'{{"y": {VECTOR}}}', top="", **settings
):
    """Write a model.py, whose function's body starts on line 6 unless there is a `top` of several lines."""
    folder.mkdir(parents=True, exist_ok=True)
    head = f"import time\nimport numpy as np, opserve\n{top}\n@opserve.model(inputs={inputs}, outputs={outputs})\n"
    indented = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    (folder / "model.py").write_text(f"{head}def run({arguments}):\n{indented}\n")
    if settings:
        (folder / "opserve.json").write_text(json.dumps(settings))
