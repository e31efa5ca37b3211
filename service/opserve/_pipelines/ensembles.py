"""Translates a Triton ensemble into a pipeline's definition."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from opserve._models.configuration import Configuration
from opserve._models.warmup_samples import datatype_of


def as_pipeline(configuration: Configuration) -> dict[str, Any]:
    config = configuration.triton
    steps = {
        f"_{at}_{re.sub('[^A-Za-z0-9]', '_', step.model_name)}": step
        for at, step in enumerate(config.ensemble_scheduling.step)
    }
    references = {entry.name: f"${entry.name}" for entry in config.input}
    producers = {}
    for name, step in steps.items():
        for output, tensor in step.output_map.items():
            if tensor in references:
                raise ValueError(f"the ensemble has two sources for the tensor {tensor!r}")
            references[tensor] = f"${name}.{output}"
            producers[tensor] = name
    read = [tensor for step in steps.values() for tensor in step.input_map.values()]
    read += [entry.name for entry in config.output]
    for tensor in read:
        if tensor not in references:
            raise ValueError(f"the ensemble's tensor {tensor!r} is no input, and no step gives it")
    needs = {
        name: sorted({producers[each] for each in step.input_map.values() if each in producers})
        for name, step in steps.items()
    }
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ValueError(f"the ensemble's steps form a cycle: {', '.join(error.args[1])}") from None
    return {
        "inputs": [_input(entry, configuration) for entry in config.input],
        "steps": [_step(name, steps[name], references) for name in order],
        "outputs": {entry.name: references[entry.name] for entry in config.output},
    }


def _input(entry: Any, configuration: Configuration) -> dict[str, Any]:
    shape = [*configuration.batch_axes, *entry.dims]
    return {"name": entry.name, "datatype": datatype_of(entry), "shape": shape, "optional": entry.optional}


def _step(name: str, step: Any, references: dict[str, str]) -> dict[str, Any]:
    arguments = {argument: references[tensor] for argument, tensor in sorted(step.input_map.items())}
    version = step.model_version if step.model_version > 0 else None
    return {"name": name, "model": step.model_name, "version": version, "args": arguments}
