"""A pipeline file in the models folder."""

from pathlib import Path

from opserve._models.settings import ModelSettings
from opserve._observe.statistics import Statistics
from opserve._pipelines.definition import read_definition
from opserve_client._wire.json_data import parse_object


class SavedPipeline:
    platform = "opserve_pipeline"

    def __init__(self, path: Path, settings: ModelSettings) -> None:
        for member in sorted(settings.model_fields_set - {"file", "versions", "labels"}):
            raise ValueError(f"{member} is no setting of a pipeline; set it for the models that the pipeline calls")
        self.settings, self.statistics = settings, Statistics()
        self.warnings: list[str] = []
        text = path.read_bytes()
        self.definition, self.text_bytes = read_definition(parse_object(text)), len(text)
        if self.definition.ports is None:
            raise ValueError("a saved pipeline must declare its inputs, if only as an empty list")
        self.inputs = self.definition.ports
