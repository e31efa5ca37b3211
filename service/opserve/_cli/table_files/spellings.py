"""The ways in which text may stand for booleans, numbers, dates and lists. A column may fit several of them."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from opserve._cli.table_files.arrow_values import MOMENTS, first_true
from opserve._cli.table_files.batches import BadValueError
from opserve._cli.table_files.dates import LOOKS_LIKE_A_DATE, read_date
from opserve._cli.table_files.rows import DAY_FIRST, DECIMAL_COMMA, DECIMAL_POINT, MONTH_FIRST
from opserve_kernels._api import show

BOOLEANS = "true or false"
NUMBERS = "a number"
DATES = "a date"
LISTS = "a list"
KINDS = (BOOLEANS, NUMBERS, DATES, LISTS)
# If most values of a column look like one of these, the others are more likely mistakes than text.
LOOKS = {NUMBERS: r"^[-+]?[.,]?\d[\d,.]*$", DATES: LOOKS_LIKE_A_DATE}
# Postal codes, phone numbers and long ids would lose something as numbers.
IDENTIFIER = r"^(0\d+|\+\d{7,}|1[89]\d{18,}|[2-9]\d{19,}|\d{21,})$"
_MISSING = pa.array(["", "-", "#n/a", "<na>", "\\n", "n/a", "na", "nan", "nat", "none", "null"])
_TRUE = ["true", "yes", "y", "t", "1"]
_FALSE = ["false", "no", "n", "f", "0"]
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_TEXTS = re.compile(rf"\[(?:(?:{_QUOTED})[,\s]*)*\]")


class Spelling(NamedTuple):
    kind: str
    name: str | None  # `--column` picks the spelling by this.
    read: Callable[[Any], Any]  # It takes a `trimmed` array.


def trimmed(texts: Any, nan_is_a_value: bool) -> Any:
    """Return texts without spaces around them, and with null for each word that stands for a missing value."""
    texts = pc.utf8_trim_whitespace(texts)
    lower = pc.utf8_lower(texts)
    is_missing = pc.is_in(lower, _MISSING)
    if nan_is_a_value:
        is_missing = pc.and_not(is_missing, pc.equal(lower, "nan"))
    return pc.if_else(is_missing, None, texts)


def _check(texts: Any, fits: Any, kind: str) -> None:
    position = first_true(pc.and_not(texts.is_valid(), fits))
    if position >= 0:
        raise BadValueError(position, f"is {show(texts[position].as_py())}, which is not {kind}")


def _booleans(texts: Any, word_count: int) -> Any:
    lower = pc.utf8_lower(texts)
    _check(texts, pc.is_in(lower, pa.array(_TRUE[:word_count] + _FALSE[:word_count])), BOOLEANS)
    return pc.if_else(texts.is_valid(), pc.is_in(lower, pa.array(_TRUE)), None)


def _numbers(texts: Any, mark: str, group: str) -> Any:
    separator = f"[{group}' \u2019\u00a0\u202f]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({separator}\d\d)*({separator}\d{{3}})+)"
    pattern = rf"(?i)^[-+]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
    plain = pc.replace_substring(texts, "\u2212", "-")
    _check(texts, pc.match_substring_regex(plain, pattern), NUMBERS)
    plain = pc.replace_substring(pc.replace_substring_regex(plain, rf"^\+|{separator}", ""), mark, ".")
    whole_numbers = pc.replace_substring_regex(plain, r"(\d)\.0*$", r"\1")
    has_fractions = pc.any(pc.match_substring(plain, ".")).as_py()
    for integers in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            exact = whole_numbers.cast(integers)
            return exact.cast(pa.float64()) if has_fractions else exact
    floats = plain.cast(pa.float64())
    is_exact_integer = pc.less_equal(pc.abs(floats), 2.0**53)
    is_integer = pc.match_substring_regex(whole_numbers, r"^-?\d+$")
    _check(texts, pc.or_(is_exact_integer, pc.invert(is_integer)), "a number that one type holds with the others")
    is_overflow = pc.and_not(pc.is_inf(floats), pc.match_substring(plain, "inf", ignore_case=True))
    _check(texts, pc.invert(is_overflow), "a number that FP64 holds")
    return floats


def _each(texts: Any, read: Callable[[str], Any], kind: str, arrow_type: Any = None) -> Any:
    """Read each distinct text in Python."""
    encoded = texts.dictionary_encode()
    values = []
    for text in encoded.dictionary.to_pylist():
        try:
            values.append(read(text))
        except (ValueError, SyntaxError, OverflowError, RecursionError):
            raise BadValueError(first_true(pc.equal(texts, text)), f"is {show(text)}, which is not {kind}") from None
    try:
        return pa.array(values, arrow_type).take(encoded.indices)
    except (pa.ArrowException, OverflowError, UnicodeError):
        raise BadValueError(0, f"and those after it are not all {kind} of one type") from None


def _read_list(text: str) -> list[Any]:
    """Read a list as JSON, Python or NumPy writes it. NumPy leaves the commas out."""
    if not (text.startswith("[") and text.endswith("]")):
        raise ValueError(text)
    with suppress(ValueError):
        return list(json.loads(text))
    if _PRINTED_TEXTS.fullmatch(text):
        return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, text)]
    return [int(word) if word.lstrip("-").isdigit() else float(word) for word in re.split(r",?\s+", text[1:-1].strip())]


def _dates(texts: Any, is_day_first: bool) -> Any:
    return _each(texts, partial(read_date, is_day_first=is_day_first), DATES, MOMENTS)


ANY_BOOLEANS = Spelling(BOOLEANS, None, partial(_booleans, word_count=len(_TRUE)))  # This is never guessed.
SPELLINGS = (
    Spelling(BOOLEANS, None, partial(_booleans, word_count=1)),
    Spelling(NUMBERS, DECIMAL_POINT, partial(_numbers, mark=".", group=",")),
    Spelling(NUMBERS, DECIMAL_COMMA, partial(_numbers, mark=",", group=".")),
    Spelling(DATES, DAY_FIRST, partial(_dates, is_day_first=True)),
    Spelling(DATES, MONTH_FIRST, partial(_dates, is_day_first=False)),
    Spelling(LISTS, None, partial(_each, read=_read_list, kind=LISTS)),
)
AS_IT_IS = Spelling("text", None, lambda texts: texts)
