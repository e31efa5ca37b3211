"""A pipeline in the models folder: a file of its own, or a Triton ensemble."""

import copy
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from opserve._models.configuration import Configuration
from opserve._pipelines.definition import read_definition
from opserve._pipelines.ensembles import as_pipeline
from opserve._runtime.statistics import Statistics
from opserve_client._wire.json_data import parse_object

LOGITS = "opserve_logits"


class SavedPipeline:
    def __init__(self, path: Path, configuration: Configuration) -> None:
        unsuitable = configuration.settings.model_fields_set - {"file", "versions", "labels"}
        if unsuitable:
            member = min(unsuitable)
            raise ValueError(f"{member} is no setting of a pipeline; set it for the models that the pipeline calls")
        config = configuration.triton
        if config and any(entry.HasField("reshape") for entry in (*config.input, *config.output)):
            raise ValueError(
                "reshape is not offered for an ensemble or a pipeline; set it for the models that it calls"
            )
        is_ensemble = path.suffix.lower() == ".pbtxt"
        self.platform = "ensemble" if is_ensemble else "opserve_pipeline"
        self.configuration = configuration if is_ensemble else configuration._replace(triton=None)
        self.labels = configuration.read_labels()
        self.warnings = configuration.warnings
        self.statistics = Statistics()
        text = path.read_bytes()
        self.modified = path.stat().st_mtime
        self.definition = read_definition(as_pipeline(configuration) if is_ensemble else parse_object(text))
        self.text_bytes = len(text)
        if self.definition.ports is None:
            raise ValueError("a saved pipeline must declare its inputs, if only as an empty list")
        self.inputs = self.definition.ports

    def argument_names(self) -> Iterator[str]:
        """Yield the names of its inputs, and of its steps' arguments."""
        yield from (port.name for port in self.inputs)
        yield from (name for step in self.definition.steps for name in step.args)

    @cached_property
    def with_logits(self) -> "SavedPipeline":
        """Return this pipeline with one more output, `LOGITS`, if its `score` is the sigmoid of something.

        Large logits all give a score of 1, so only they can tell the order.
        """
        outputs = self.definition.outputs
        for step in self.definition.steps:
            gives_score = outputs.get("score") in (f"${step.name}", f"${step.name}.out")
            if gives_score and step.op == "sigmoid" and isinstance(step.args.get("x"), str):
                extended = copy.copy(self)
                extended.definition = self.definition.model_copy(update={"outputs": outputs | {LOGITS: step.args["x"]}})
                return extended
        return self
