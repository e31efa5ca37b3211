"""Validates the JSON documents that people write, and words the first mistake as opserve's other errors do."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from opserve_kernels._api import InvalidArgumentError, show, suggest

D = TypeVar("D", bound="Document")
_EXPECTED = {
    **dict.fromkeys(["dict_type", "model_type"], "an object"),
    "list_type": "a list",
    "string_type": "a string",
    "int_type": "a whole number",
    "float_type": "a number",
}


class Document(BaseModel):
    """A JSON object with known members. A validator's message must continue a sentence that starts with the name."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_members(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for member in given:
                if member not in cls.model_fields:
                    raise ValueError(f"has no member {show(member)}{suggest(member, cls.model_fields)}")
        return given


def _place(what: str, document: Any, path: tuple[int | str, ...]) -> str:
    """Name a place in a document. An item of the list "steps" that has a name is called "step 'name'"."""
    place = what
    member = ""
    for depth, key in enumerate(path):
        document = document.get(key) if isinstance(document, dict) else document[key]
        if isinstance(key, str):
            place = f"{key} of {place}" if depth else key
            member = key
        elif isinstance(document, dict) and isinstance(document.get("name"), str) and document["name"].isidentifier():
            place = f"{member.removesuffix('s')} {show(document['name'])}"
        else:
            place = place.replace(member, f"{member}[{key}]", 1)
    return place


def validate(kind: type[D], document: Any, what: str) -> D:
    try:
        return kind.model_validate(document)
    except ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "is missing"
    elif error["type"] in _EXPECTED:
        problem = f"must be {_EXPECTED[error['type']]}, not {show(error['input'])}"
    else:
        problem = f"{error['msg'].replace('Input should', 'must')}, not {show(error['input'])}"
    raise InvalidArgumentError(f"{_place(what, document, error['loc'])} {problem}")
