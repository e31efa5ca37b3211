"""A pipeline file in the models folder."""

from pathlib import Path

from opserve._pipelines.definition import read_definition
from opserve_client._wire.json_data import parse_object


class SavedPipeline:
    platform = "opserve_pipeline"
    left_out = ""  # Unlike an ONNX model, it has no outputs that cannot be served.

    def __init__(self, path: Path) -> None:
        text = path.read_bytes()
        self.definition, self.text_bytes = read_definition(parse_object(text)), len(text)
        if self.definition.ports is None:
            raise ValueError("a saved pipeline must declare its inputs, if only as an empty list")
        self.inputs = self.definition.ports
