"""Refuses what a request says and the server would not act on, unless that cannot change the answer."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from opserve._runtime.messages import Request
from opserve_kernels._api import InvalidArgumentError, UnsupportedError, show, suggest

_PLAIN_CONTENT_TYPES = (None, "np", "pd", "str")  # MLServer's other codecs, such as base64, change what bytes mean.
_TENSOR_PARAMETERS = {
    "input": ("binary_data_size", "content_type", "headers"),
    "output": ("binary_data", "classification", "content_type", "headers"),
}
_TENSOR_MEMBERS = {"input": ("name", "datatype", "shape", "data", "parameters"), "output": ("name", "parameters")}
# These mean something elsewhere in a request, so a caller who gives one as a parameter expects an effect.
_MISPLACED = ("version", "model_version", "outputs", "classification", "binary_data")
_TEXT_OPTIONS = ("truncate", "dimensions", "prompt_name")
_CONTROLS = ("backend", "if_version", "timeout", "timings")
_LIKENESS_OF_A_TYPO = 0.8


def refuse_unknown(what: str, kind: str, given: Iterable[str], known: Collection[str] = ()) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"{what} has no {kind} {show(name)}{suggest(name, known)}")


def check_content_type(value: object) -> None:
    if value not in _PLAIN_CONTENT_TYPES:
        raise UnsupportedError(f"the content_type {show(value)} is not decoded here; send the plain values")


def check_tensor_members(kind: str, entry: Mapping[str, Any]) -> None:
    """Check the JSON of one of a request's tensors. Its `kind` is "input" or "output"."""
    refuse_unknown(f"{kind} {show(entry['name'])}", "member", entry, _TENSOR_MEMBERS[kind])


def check_tensor_parameters(kind: str, name: str, parameters: Mapping[str, Any]) -> None:
    if not parameters:
        return
    if "shared_memory_region" in parameters:
        raise UnsupportedError("this server does not offer the protocol's shared_memory_region parameter")
    refuse_unknown(f"{kind} {show(name)}", "parameter", parameters, _TENSOR_PARAMETERS[kind])
    check_content_type(parameters.get("content_type"))


def check_spare_parameters(request: Request, spare: Iterable[str], arguments: Iterable[str]) -> None:
    """Check the parameters that a model has no use for. `arguments` names its inputs, and those of its steps.

    Triton's callers attach their own notes in this way. Those pass, unless they look meant for the model.
    """
    spare = list(spare)
    if not spare:
        return
    refuse_unknown("a model", "query parameter", request.query_names.intersection(spare))
    meaningful = {name.lower(): name for name in (*_CONTROLS, *_MISPLACED, *_TEXT_OPTIONS, *arguments)}
    for name in spare:
        for like in difflib.get_close_matches(name[:140].lower(), meaningful, 1, _LIKENESS_OF_A_TYPO):
            raise InvalidArgumentError(
                f"the parameter {show(name)} would have no effect, though it looks like {meaningful[like]!r};"
                ' a model takes only tensors, under inputs or as "@name"'
            )
