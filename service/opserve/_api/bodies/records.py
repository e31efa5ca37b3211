"""The `:predict` form of TensorFlow Serving and KServe V1: plain JSON rows in, and a prediction for each out."""

import base64
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from opserve._api.bodies.encode import JSON, Encoded
from opserve._models.signature import Port
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._storage.formats.documents import Document, validate
from opserve._storage.formats.request_json import parse_request_json
from opserve_client._wire.json_data import from_json, json_number
from opserve_client._wire.tensors import BYTES, NAMES, UnrepresentableError, WireError
from opserve_kernels._api import BF16, FLOATS, FP32, Array, InvalidArgumentError, TooLargeError, show

_MAX_LONE_ROWS = 4096
_VALUES_PER_PIECE = 1 << 14  # One call into the JSON library holds the GIL.


class Records(Document):
    """`instances` has a row for each prediction. `inputs` has whole tensors in its place, and gets `outputs`."""

    instances: Any = None
    inputs: Any = None
    signature_name: Literal["", "serving_default"] = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


def read_records(body: memoryview) -> Records:
    records = validate(Records, parse_request_json(body), "the body")
    if (records.instances is None) == (records.inputs is None):
        raise InvalidArgumentError("the body needs either instances or inputs")
    if records.inputs is None and not isinstance(records.instances, list):
        raise InvalidArgumentError(f"instances must be a list of rows, not {show(records.instances)}")
    return records


def _is_base64(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"b64"}


def _as_bytes(value: Any) -> bytes:
    try:
        if _is_base64(value):
            return base64.b64decode("".join(value["b64"].split()), validate=True)
        if type(value) is str:
            return value.encode()
    except (AttributeError, ValueError):
        raise WireError("it holds text that is not valid Unicode, or b64 that is not base64") from None
    raise WireError(f"it holds {'null' if value is None else show(value)}, which is not text")


def _tensor(values: Any, port: Port, rank: int | None) -> Array:
    """Convert nested lists. Axes of size 1 are added at the end, up to `rank`, where the port has them."""
    try:
        nested = np.array(values, object)
    except ValueError:
        raise WireError("its lists differ in length") from None
    flat = nested.ravel().tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise WireError("its lists differ in length")
    shape = nested.shape
    if rank is not None and len(shape) < rank and set(port.shown_shape[len(shape) - rank :]) == {1}:
        shape += (1,) * (rank - len(shape))
    if port.dtype == BYTES:
        return np.fromiter(map(_as_bytes, flat), BYTES, len(flat)).reshape(shape)
    if type(None) in kinds and port.dtype in FLOATS:
        flat = [math.nan if value is None else value for value in flat]
    if bool in kinds and port.dtype.kind != "b":
        flat = [int(value) if type(value) is bool else value for value in flat]
    return from_json(flat, FP32, shape).astype(BF16) if port.dtype == BF16 else from_json(flat, port.dtype, shape)


def _named(given: Any, ports: Sequence[Port], what: str) -> Mapping[str, Any]:
    """Return a row's or the body's values by input. A bare value is that of the only input."""
    required = [port.name for port in ports if not port.optional]
    if type(given) is not dict or _is_base64(given):
        if len(required) != 1:
            raise InvalidArgumentError(f"{what} must be an object with {', '.join(required)}, not {show(given)}")
        return {required[0]: given}
    names = [port.name for port in ports]
    if len(required) == 1 and given.keys().isdisjoint(names):
        raise InvalidArgumentError(
            f"{what} has fields that the model does not name: its one input is {required[0]!r}, so send the values"
            " as a list, in the order that it was trained on"
        )
    refuse_unknown(what, "field", given, names)
    for name in required:
        if name not in given:
            raise InvalidArgumentError(f"{what} lacks the field {name!r}")
    return given


def _rows_of(values: Sequence[Any], port: Port) -> Array:
    tensor = _tensor(values, port, None if port.shape is None else len(port.shape))
    if port.shape is not None and not port._replace(shape=(None, *port.shape[1:])).accepts(tensor):
        raise WireError(f"it has the shape {list(tensor.shape[1:])}, in place of {port.shown_shape[1:]}")
    return tensor


def _column(values: Sequence[Any], port: Port) -> Array:
    """Convert all rows at once. Only after an error is each taken alone, to find the one to blame."""
    try:
        return _rows_of(values, port)
    except WireError:
        rows: list[Array] = []
    for at, value in enumerate(values):
        try:
            rows.append(_rows_of([value], port))
            if rows[at].shape != rows[0].shape:
                raise WireError("its shape is not that of the first row")
        except WireError as error:
            problem = str(error).replace("data holds", "it holds", 1)
            raise InvalidArgumentError(f"instances[{at}], field {port.name!r}: {problem}") from None
    return np.concatenate(rows)  # Some rows have a scalar, and others a list of one.


def _whole(value: Any, port: Port) -> Array:
    try:
        return _tensor(value, port, None if port.shape is None else len(port.shape))
    except WireError as error:
        raise InvalidArgumentError(f"input {port.name!r}: {error}") from None


class Batch(NamedTuple):
    inputs: dict[str, Array]
    rows: int | None  # This is None if its outputs are wanted whole.


def takes_one_row(ports: Sequence[Port]) -> bool:
    return any(port.shape and port.shape[0] == 1 and not port.optional for port in ports)


def batches_of(records: Records, ports: Sequence[Port]) -> list[Batch]:
    """Return the requests to make of a model: one for all rows, or one for each if the model takes only one."""
    if records.instances is None:
        given = _named(records.inputs, ports, "inputs")
        return [Batch({port.name: _whole(given[port.name], port) for port in ports if port.name in given}, None)]
    rows = [_named(row, ports, f"instances[{at}]") for at, row in enumerate(records.instances)]
    if not rows:
        return []
    inputs = {}
    for port in ports:
        lacking = [at for at, row in enumerate(rows) if port.name not in row]
        if len(lacking) == len(rows):
            continue
        if lacking:
            raise InvalidArgumentError(f"instances[{lacking[0]}] lacks the field {port.name!r}, which other rows have")
        values = [row[port.name] for row in rows]
        if port.shape != ():
            inputs[port.name] = _column(values, port)
        elif values.count(values[0]) == len(values):
            inputs[port.name] = _whole(values[0], port)
        else:
            raise InvalidArgumentError(f"the model takes one {port.name!r} for all rows, but they differ in it")
    if not takes_one_row(ports):
        return [Batch(inputs, len(rows))]
    if len(rows) > _MAX_LONE_ROWS:
        raise TooLargeError(f"the model takes one row at a time, so the limit is {_MAX_LONE_ROWS} instances")
    return [Batch({name: x[at : at + 1] if x.ndim else x for name, x in inputs.items()}, 1) for at in range(len(rows))]


def _plain_text(value: bytes, is_binary: bool) -> Any:
    if not is_binary:
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    return {"b64": base64.b64encode(value).decode()}


def _plain(name: str, tensor: Array) -> Any:
    """Return a tensor as nested lists. NaN is null, as it is on the way in."""
    if tensor.dtype.kind == "c":
        raise UnrepresentableError(f"the output {name!r} is {NAMES[tensor.dtype]}, which travels in binary only")
    if tensor.dtype == BYTES:
        flat = [_plain_text(value, name.endswith("_bytes")) for value in tensor.flat]
    elif tensor.dtype in FLOATS and not np.isfinite(tensor).all():
        flat = [None if math.isnan(value) else json_number(value) for value in tensor.astype(float).ravel().tolist()]
    else:
        return (tensor.astype(FP32) if tensor.dtype == BF16 else tensor).tolist()
    return np.fromiter(flat, object, len(flat)).reshape(tensor.shape).tolist()


def _prediction(values: Mapping[str, Any]) -> Any:
    return next(iter(values.values())) if len(values) == 1 else values


def by_row(outputs: Mapping[str, Array], rows: int, row_axes: Mapping[str, bool] | None) -> dict[str, Array]:
    """Return outputs with a row on axis 0. For a model that takes one row, `row_axes` says which have that axis."""
    if row_axes is not None:
        outputs = {name: tensor if row_axes.get(name) else tensor[None] for name, tensor in outputs.items()}
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise InvalidArgumentError(
                f"the output {name!r} has the shape {list(tensor.shape)}, and so no row for each instance;"
                " send inputs in place of instances"
            )
    return dict(outputs)


def _pieces(outputs: Mapping[str, Array]) -> Iterator[str]:
    rows = len(next(iter(outputs.values())))
    step = max(_VALUES_PER_PIECE * rows // max(sum(tensor.size for tensor in outputs.values()), 1), 1)
    for at in range(0, rows, step):
        columns = [_plain(name, tensor[at : at + step]) for name, tensor in outputs.items()]
        predictions = [_prediction(dict(zip(outputs, row, strict=True))) for row in zip(*columns, strict=True)]
        yield json.dumps(predictions)[1:-1]


def write_predictions(results: Sequence[Mapping[str, Array]]) -> Encoded:
    text = ", ".join(piece for outputs in results for piece in _pieces(outputs))
    return Encoded([f'{{"predictions": [{text}]}}'.encode()], {"content-type": JSON})


def write_outputs(outputs: Mapping[str, Array]) -> Encoded:
    document = {"outputs": _prediction({name: _plain(name, tensor) for name, tensor in outputs.items()})}
    return Encoded([json.dumps(document).encode()], {"content-type": JSON})
