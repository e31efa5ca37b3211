"""Ops that make a tensor from their parameters alone."""

import math
from fractions import Fraction

from opserve_kernels._catalogue.axes import require_sizes
from opserve_kernels._catalogue.declaration import Op, Plan, ScalarRule, TensorSpec
from opserve_kernels._catalogue.numbers import Number, number_as_tensor
from opserve_kernels._catalogue.parameters import INTEGER_LIST, NUMBER, Parameter, datatype_among
from opserve_kernels._datatypes import EVERY, FLOATS, FP64, INT64, INTEGERS, NAMES, DType, Shape
from opserve_kernels._errors import InvalidArgumentError, TooLargeError


def _full_rule(shape: Shape, value: Number, datatype: DType | None) -> Plan:
    require_sizes(shape)
    element = number_as_tensor("value", value, ScalarRule.FITTED, datatype)
    return Plan(TensorSpec(element.dtype, shape), {"element": element})


def _wrapped_to_int64(number: Number) -> Number:
    return (number + 2**63) % 2**64 - 2**63


def _arange_rule(start: Number, stop: Number, step: Number, datatype: DType) -> Plan:
    for name, value in (("start", start), ("stop", stop), ("step", step)):
        if not math.isfinite(number_as_tensor(name, value, ScalarRule.FITTED, FP64)):
            raise InvalidArgumentError(f"{name} must be finite, not {value}")
        if datatype in INTEGERS and name != "stop" and value != int(value):
            raise InvalidArgumentError(
                f"{name} is {value}, which does not fit {NAMES[datatype]}; name a float datatype"
            )
    if not step:
        raise InvalidArgumentError("step must not be 0")
    steps: Fraction | float
    if datatype in INTEGERS:
        start = int(start)
        step = int(step)
        steps = (Fraction(stop) - start) / step
    else:
        start = float(start)
        step = float(step)
        steps = (stop - start) / step
    if steps >= 2**62:
        raise TooLargeError("the result would have more than 2^62 elements")
    count = math.ceil(max(steps, 0))
    if count:  # These calls raise if either end does not fit the datatype.
        last = start + (count - 1) * step
        number_as_tensor("start", start, ScalarRule.FITTED, datatype)
        number_as_tensor("the last value", last, ScalarRule.FITTED, datatype)
    if datatype in INTEGERS:  # Every value fits, so arithmetic that wraps in INT64 gives it exactly.
        start = _wrapped_to_int64(start)
        step = _wrapped_to_int64(step)
    return Plan(TensorSpec(datatype, (count,)), {"start": start, "step": step})


OPS = (
    Op(
        "full",
        "A tensor with one value throughout.",
        (),
        (
            Parameter("shape", INTEGER_LIST, None, "The shape of the result.", required=True),
            Parameter("value", NUMBER, None, "The value, which must fit the datatype.", required=True),
            Parameter("datatype", datatype_among(EVERY), None, "Absent: INT64, FP64 or BOOL, as the value is."),
        ),
        _full_rule,
        example={"shape": [2, 3], "value": 0, "datatype": "FP32"},
    ),
    Op(
        "arange",
        "start, start + step and so on, up to but without stop.",
        (),
        (
            Parameter("start", NUMBER, 0, "The first value."),
            Parameter("stop", NUMBER, None, "The end, which is left out.", required=True),
            Parameter("step", NUMBER, 1, "The distance between values."),
            Parameter("datatype", datatype_among(INTEGERS | FLOATS), INT64, "The datatype of the values."),
        ),
        _arange_rule,
        example={"stop": 4},
    ),
)
