"""`@opserve.op`, and the catalogue that `--ops` extends with such ops."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Any, Literal, TypeVar

import numpy as np

from opserve._runtime.errors import StartupError
from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._runtime.user_code import CodeError, error_for_caller, import_failure, read_only
from opserve._tensors.controls import CONTROL_NAMES
from opserve_client._wire.tensors import canonical
from opserve_kernels._api import (
    BOOLEAN,
    FLOAT,
    FP32,
    INTEGER,
    INTEGER_LIST,
    NAMES,
    UNKNOWN,
    VARIANTS,
    Array,
    Cost,
    Kind,
    Op,
    OpVariant,
    Parameter,
    Plan,
    Tensor,
    TensorSpec,
    charge_memory,
)

F = TypeVar("F", bound=Callable[..., Any])
_DECLARATION = "__opserve_op__"
_NAME = re.compile("[a-z]([a-z0-9_]*[a-z0-9])?")  # A name that ends in an underscore would be an op in place.
_ANY_RESULT = TensorSpec(FP32, (UNKNOWN,))
_HEAVY = Cost(2 * LIGHT_BYTES, may_wait=True)  # Nothing tells how long a plug-in takes.


def _read_text(choices: Sequence[str] | None, value: Any) -> str:
    if not isinstance(value, str) or (choices is not None and value not in choices):
        raise ValueError(value)
    return value


_KINDS: dict[Any, Kind] = {
    bool: BOOLEAN,
    int: INTEGER,
    float: FLOAT,
    str: Kind("text", "a string", "str", {"type": "string"}, partial(_read_text, None)),
    Sequence[int]: INTEGER_LIST,
    tuple[int, ...]: INTEGER_LIST,
    list[int]: INTEGER_LIST,
}


def _without_none(annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    others = [each for each in typing.get_args(annotation) if each is not NoneType]
    return others[0] if is_union and len(others) == 1 else annotation


def _tensor(name: str, annotation: Any, is_optional: bool) -> Tensor:
    """`NDArray[np.float32]` takes only that datatype, and `np.ndarray` any."""
    element = annotation
    while typing.get_args(element):
        element = typing.get_args(element)[-1]
    is_abstract = not (isinstance(element, type) and issubclass(element, np.generic))
    allowed = frozenset(dtype for dtype in NAMES if is_abstract or issubclass(dtype.type, element))
    if not allowed:
        raise TypeError(f"{name} is annotated with {element.__name__}, which is none of the protocol's datatypes")
    only = next(iter(allowed)) if len(allowed) == 1 else None
    return Tensor(name, allowed, optional=is_optional, list_type=only)


def _argument(parameter: inspect.Parameter, annotation: Any) -> Tensor | Parameter:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{name} must be an argument that can be given by name")
    if name in CONTROL_NAMES or name.startswith(("opserve_", "triton_")):
        raise TypeError(f"{name} is a control of every request, so no argument may have that name")
    is_required = parameter.default is parameter.empty
    annotation = _without_none(annotation)
    if np.ndarray in (annotation, typing.get_origin(annotation)):
        return _tensor(name, annotation, not is_required)
    choices = typing.get_args(annotation)
    kind = _KINDS.get(annotation)
    if typing.get_origin(annotation) is Literal and all(isinstance(each, str) for each in choices):
        schema = {"type": "string", "enum": list(choices)}
        kind = Kind(" / ".join(choices), f"one of {', '.join(choices)}", "str", schema, partial(_read_text, choices))
    if kind is None:
        raise TypeError(f"{name} needs the annotation np.ndarray, bool, int, float, str, a Literal or Sequence[int]")
    default = None if is_required or parameter.default is None else kind.read(parameter.default)
    return Parameter(name, kind, default, "", is_required)


def _own_copy(what: str, result: Any) -> Array:
    """Copy a result, since it may be a view of an input, or memory that the function will use again."""
    try:
        array = canonical(np.asarray(result))
    except (TypeError, ValueError):
        raise CodeError(f"{what} returned a {type(result).__name__}, which is no tensor") from None
    charge_memory(array.nbytes)
    return array.copy()


def _run(function: Callable[..., Any], count: int, /, **arguments: Any) -> list[Array]:
    file = Path(inspect.unwrap(function).__code__.co_filename)
    what = f"the op {function.__name__}"
    given = {name: read_only(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}
    try:
        returned = function(**given)
    except BaseException as error:
        raise error_for_caller(what, error, file.parent) from error
    if not count:
        return [_own_copy(what, returned)]
    if not isinstance(returned, tuple) or len(returned) != count:
        raise CodeError(f"{what} must return a tuple of {count} tensors")
    return [_own_copy(what, each) for each in returned]


def op(function: F) -> F:
    """Declare an op for `--ops`. The annotations say which arguments are tensors, and which are parameters.

    It returns one tensor, or the fields of the NamedTuple that it is annotated to return.
    """
    name = function.__name__
    if not _NAME.fullmatch(name) or name in VARIANTS:
        raise TypeError(f"an op needs a lower-case name that no built-in op has, with no _ at its end, not {name!r}")
    if inspect.iscoroutinefunction(function):
        raise TypeError("an op runs on a thread, so it must not be async")
    hints = typing.get_type_hints(inspect.unwrap(function))
    arguments = [_argument(each, hints.get(each.name)) for each in inspect.signature(function).parameters.values()]
    parameters = tuple(each for each in arguments if isinstance(each, Parameter))
    fields: tuple[str, ...] = getattr(hints.get("return"), "_fields", ())

    def rule(**given: Any) -> Plan:
        settings = {each.name: given[each.name] for each in parameters}
        return Plan(_ANY_RESULT, settings, extra_outputs=(_ANY_RESULT,) * len(fields[1:]))

    declared = Op(
        name,
        " ".join((inspect.getdoc(function) or "A plug-in.").partition("\n\n")[0].split()),
        tuple(each for each in arguments if isinstance(each, Tensor)),
        parameters,
        rule,
        example={},
        outputs=fields or ("out",),
        cost=lambda specs, plan: _HEAVY,
        function=partial(_run, function, len(fields)),
    )
    setattr(function, _DECLARATION, declared)
    return function


def _import(given: str) -> ModuleType:
    if not given.endswith(".py"):
        return importlib.import_module(given)
    path = Path(given).expanduser().absolute()
    # The name is the same at each start, since Numba's cache refers to a function's module.
    name = f"opserve_ops_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def catalogue_with(modules: Iterable[str]) -> dict[str, OpVariant]:
    """Return the built-in ops and those of some modules, by name."""
    variants = dict(VARIANTS)
    for given in dict.fromkeys(modules):
        try:
            module = _import(given)
        except Exception as error:
            folder = Path(given).expanduser().absolute().parent
            raise StartupError(f"--ops {given} does not load: {import_failure(error, folder)}") from None
        declared = [inspect.getattr_static(each, _DECLARATION, None) for each in vars(module).values()]
        found = [each for each in declared if isinstance(each, Op)]
        if not found:
            raise StartupError(f"--ops {given} has no function with @opserve.op")
        for each in found:
            if variants.setdefault(each.name, OpVariant(each.name, each, None)).op is not each:
                raise StartupError(f"--ops {given} has the op {each.name}, and so has an earlier module")
    return variants
