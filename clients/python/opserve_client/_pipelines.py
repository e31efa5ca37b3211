"""Converts expressions to pipeline documents."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opserve_client._errors import InvalidArgumentError
from opserve_client._filters import with_references
from opserve_client._owners import check_same_server, first_owner
from opserve_client._reference import Node, Placeholder, Reference, is_tensor, upstream_nodes
from opserve_client._transport import CallContext
from opserve_client._wire.tensors import NAMES, Array

_MAX_SAVED_VALUES = 1 << 16


def _is_operand(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray)


def _in_step_order(nodes: list[Node]) -> list[Node]:
    """Move the writes whose results no step reads to the end, since the server requires a write to come last."""
    read_ids = set()
    for node in nodes:
        for value in node.args.values():
            if is_tensor(value):
                read_ids.add(id(value._source))
    return sorted(nodes, key=lambda node: node.writes and id(node) not in read_ids)


class PipelineWriter:
    """A writer for the pipeline of a request. Local arrays become the request's inputs."""

    def __init__(self) -> None:
        self.inputs: dict[str, Array] = {}
        self.writes = False
        self._steps: list[dict[str, Any]] = []
        self._names: dict[int, str] = {}  # The key is the `id` of a node or an array, so that each is sent once.

    def document(self, outputs: Mapping[str, Reference], last: Node | None = None) -> dict[str, Any]:
        nodes = upstream_nodes([*outputs.values(), last])
        for node in _in_step_order(nodes):
            args = {name: self._argument(value) for name, value in node.args.items()}
            if "table" in node.action:
                args = with_references(args, {name: args[name] for name in args if _is_operand(node.args[name])})
            if node.writes:
                self.writes = True
            self._names[id(node)] = self._add_step(node.action, args)
        return {"outputs": {name: self._argument(handle) for name, handle in outputs.items()}, "steps": self._steps}

    def _add_step(self, action: dict[str, Any], args: dict[str, Any]) -> str:
        prefix = action.get("op", "model").rstrip("_")
        name = f"{prefix}_{len(self._steps)}"
        self._steps.append({"name": name, **action, "args": args})
        return name

    def _argument(self, value: Any) -> Any:
        """Return an argument as the document writes it: `@name` for a resident tensor, `$name` for a step or input."""
        source = value._source if is_tensor(value) else value
        if is_tensor(value) and isinstance(source, str):
            return f"@{source}"
        if isinstance(source, Node):
            step = self._names[id(source)]
            return f"${step}.{value._output}" if value._output else f"${step}"
        if not isinstance(source, np.ndarray | Placeholder):
            return value
        if id(source) not in self._names:
            if isinstance(source, np.ndarray):
                self._names[id(source)] = self._add_array(source)
            else:
                self._names[id(source)] = self._add_placeholder(source)
        return f"${self._names[id(source)]}"

    def _add_array(self, array: Array) -> str:
        name = f"input_{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def _add_placeholder(self, placeholder: Placeholder) -> str:
        raise InvalidArgumentError(f"the placeholder {placeholder.name!r} has no value; it is for save_pipeline")


class _FileWriter(PipelineWriter):
    """A writer for a saved pipeline. Placeholders become its inputs, and local arrays become constants."""

    def __init__(self) -> None:
        super().__init__()
        self.declared: dict[str, dict[str, Any]] = {}

    def _add_array(self, array: Array) -> str:
        fits_json = 0 < array.size <= _MAX_SAVED_VALUES and array.dtype.kind not in "cO" and np.isfinite(array).all()
        if not fits_json:
            raise InvalidArgumentError(
                f"a local {NAMES[array.dtype]} {list(array.shape)} cannot be saved as JSON;"
                " make it a placeholder or a resident tensor"
            )
        values = array.tolist()
        if isinstance(values, int) and values >= 2**63:  # A bare number with no tensor beside it must fit INT64.
            return self._add_step({"op": "full"}, {"shape": [], "value": values, "datatype": "UINT64"})
        return self._add_step({"op": "cast"}, {"x": values, "datatype": NAMES[array.dtype]})

    def _add_placeholder(self, placeholder: Placeholder) -> str:
        entry = {"name": placeholder.name, "datatype": placeholder.datatype, "shape": list(placeholder.shape)}
        if self.declared.setdefault(placeholder.name, entry) != entry:
            raise InvalidArgumentError(f"two different placeholders are named {placeholder.name!r}")
        return placeholder.name


def save_pipeline(path: str | os.PathLike[str], outputs: Mapping[str, Reference]) -> None:
    """Write expressions to a file that a server can serve as a model, such as `models/NAME.pipeline.json`."""
    client = first_owner(outputs.values())
    if client:
        check_same_server(client._transport, outputs.values(), CallContext(client._timeout, client._retries))
    writer = _FileWriter()
    body = writer.document(outputs)
    document = {
        "format": 1,
        "inputs": list(writer.declared.values()),
        "steps": body["steps"],
        "outputs": body["outputs"],
    }
    try:
        text = json.dumps(document, indent=1, allow_nan=False)
    except ValueError:
        raise InvalidArgumentError(
            "a list with NaN or an infinity cannot be saved as JSON; make it a placeholder or a resident tensor"
        ) from None
    Path(path).write_text(text + "\n")
