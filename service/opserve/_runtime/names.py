"""The names that models, resident tensors and keyed tables may have."""

import re

from opserve_kernels._api import InvalidArgumentError, show

MAX_NAME_LENGTH = 128
_PATTERN = f"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}"
_NAME = re.compile(_PATTERN)
OP_MODEL_PREFIX = "ops."
TABLE_PREFIX = "_tables."  # No other name starts with an underscore.


def name_problem(name: str) -> str | None:
    return None if _NAME.fullmatch(name) else f"a name must match {_PATTERN}"


def check_tensor_name(name: str) -> None:
    problem = name_problem(name)
    if problem:
        raise InvalidArgumentError(f"{show(name)} cannot name a tensor: {problem}")


def stored_table_name(name: str) -> str:
    """Return the name under which the store has a table, which no tensor can have."""
    problem = name_problem(name)
    if problem:
        raise InvalidArgumentError(f"{show(name)} cannot name a table: {problem}")
    return TABLE_PREFIX + name


def table_and_verb(model: str) -> tuple[str, str] | None:
    """Return the parts of a model name that has the form _tables.NAME.VERB."""
    if not model.startswith(TABLE_PREFIX):
        return None
    table, dot, verb = model.removeprefix(TABLE_PREFIX).rpartition(".")
    return (table, verb) if dot else None


def model_name_problem(name: str) -> str | None:
    if name.startswith(OP_MODEL_PREFIX):
        return f"a model's name may not start with {OP_MODEL_PREFIX!r}"
    if name == "stats":
        return "the protocol reserves the name 'stats'"
    return name_problem(name)
