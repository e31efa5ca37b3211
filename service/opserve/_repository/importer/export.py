"""Exports a function of a PyTorch model to ONNX."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from opserve._repository.importer.source import CannotImportError

_OPSET = 23  # This is the first with a fused Attention node.


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the libraries' advice and progress bars. Whatever matters in them, the import checks by itself."""
    transformers.logging.disable_progress_bar()
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, function: Callable[..., Any], names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._function = function
        self._names = names

    def forward(self, inputs: list[Any]) -> Any:
        return self._function(**dict(zip(self._names, inputs, strict=True)))


def _convert(module: Any, example: Mapping[str, Any], output: str) -> Any:
    axes = [{0: "n", 1: "length"} if tensor.ndim == 2 else {0: "n"} for tensor in example.values()]
    return torch.onnx.export(
        module,
        (list(example.values()),),
        dynamic_shapes=(axes,),
        input_names=list(example),
        output_names=[output],
        opset_version=_OPSET,
        verbose=False,
    )


def _convert_fused_or_not(module: Any, example: Mapping[str, Any], output: str) -> Any:
    """PyTorch fails on the fused attention of some models, such as T5, but takes it written out."""
    with suppress(torch.onnx.OnnxExporterError):
        return _convert(module, example, output)
    for each in module.modules():
        if isinstance(each, transformers.PreTrainedModel):
            each.set_attn_implementation("eager")
    return _convert(module, example, output)


def export(model: Any, function: Callable[..., Any], example: Mapping[str, Any], output: str, path: Path) -> None:
    """Write `function`, whose weights are `model`'s. Every input gets any number of rows, and a matrix any length."""
    try:
        with quietly():
            program = _convert_fused_or_not(_Function(model, function, list(example)).eval(), example, output)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CannotImportError(f"PyTorch cannot export it: {cause}") from None
    graph = program.model.graph
    for node in graph.all_nodes():  # These notes hold stack traces, with the paths of the importing machine.
        node.metadata_props.clear()
    graph.metadata_props.clear()
    program.save(path)
