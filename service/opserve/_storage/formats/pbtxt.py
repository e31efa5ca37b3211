"""Parses Triton's config.pbtxt."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from opserve._storage.formats.protocol import message_class

_MAX_PROBLEM_LENGTH = 200


def parse_model_config(text: str) -> Any:
    """Return the `ModelConfig`. A ValueError gives the line of a mistake, such as a field that Triton does not have."""
    try:
        return text_format.Parse(text, message_class("inference.ModelConfig")())
    except text_format.ParseError as error:
        problem = str(error).partition(" : ")[2] or str(error)
        line = error.GetLine() or len(text.splitlines())  # There is no line where the text ends too early.
        raise ValueError(f"line {line}: {problem[-_MAX_PROBLEM_LENGTH:]}") from None


def fields_in(message: Any, prefix: str = "") -> Iterator[str]:
    """Yield the path of each field that is set, such as "input" and then "input.dims". A map counts as one field."""
    for field, value in message.ListFields():
        yield prefix + field.name
        if field.message_type and not field.message_type.GetOptions().map_entry:
            children = [value] if hasattr(value, "ListFields") else value
            for each in children:
                yield from fields_in(each, f"{prefix}{field.name}.")
