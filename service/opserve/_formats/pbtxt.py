"""Parses Triton's config.pbtxt, and lists the fields in it that opserve does not know."""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from opserve._formats.protocol import message_class

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[-+.\w]++|\S""")
_MAX_DEPTH = 32


def _unknown_fields(text: str, descriptor: Any) -> Iterator[str]:
    """Yield the paths of the fields that protobuf skips, which it does without a word."""
    tokens = [token for token in _TOKEN.findall(text) if not token.startswith("#")]
    field: tuple[str, Any] = "", None  # The messages that follow belong to this field, whose type is None if unknown.
    within: list[tuple[str, Any]] = [("", descriptor)]
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in ("{", "<"):
            within.append(field)
            if len(within) > _MAX_DEPTH:
                raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
        elif token in ("}", ">") and len(within) > 1:
            field = within.pop()
        elif token.isidentifier() and following in (":", "{", "<", "["):
            prefix, message = within[-1]
            known = message and message.fields_by_name.get(token)
            field = f"{prefix}{token}.", known and known.message_type
            if message and not known:
                yield prefix + token


def parse_model_config(text: str) -> tuple[Any, list[str]]:
    """Return the `ModelConfig`, and the paths of its unknown fields. A ValueError gives the line of a mistake."""
    config = message_class("inference.ModelConfig")()
    unknown = list(dict.fromkeys(_unknown_fields(text, config.DESCRIPTOR)))
    try:
        return text_format.Merge(text, config, allow_unknown_field=True), unknown
    except text_format.ParseError as error:
        problem = str(error).partition(" : ")[2] or str(error)
        raise ValueError(f"line {error.GetLine() or '?'}: {problem[-200:]}") from None
