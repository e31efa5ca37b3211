"""A pipeline in the models folder: a file of its own, or a Triton ensemble."""

from pathlib import Path

from opserve._models.configuration import Configuration
from opserve._observe.statistics import Statistics
from opserve._pipelines.definition import read_definition
from opserve._pipelines.ensembles import as_pipeline
from opserve_client._wire.json_data import parse_object


class SavedPipeline:
    def __init__(self, path: Path, configuration: Configuration) -> None:
        for member in sorted(configuration.settings.model_fields_set - {"file", "versions", "labels"}):
            raise ValueError(f"{member} is no setting of a pipeline; set it for the models that the pipeline calls")
        is_ensemble = path.suffix.lower() == ".pbtxt"
        self.platform = "ensemble" if is_ensemble else "opserve_pipeline"
        self.configuration = configuration if is_ensemble else configuration._replace(triton=None)
        self.labels, self.warnings, self.statistics = configuration.read_labels(), configuration.warnings, Statistics()
        text, self.modified = path.read_bytes(), path.stat().st_mtime
        self.definition = read_definition(as_pipeline(configuration) if is_ensemble else parse_object(text))
        self.text_bytes = len(text)
        if self.definition.ports is None:
            raise ValueError("a saved pipeline must declare its inputs, if only as an empty list")
        self.inputs = self.definition.ports
