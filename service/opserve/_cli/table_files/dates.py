"""Reads a date as people and spreadsheets write it."""

import re
from datetime import datetime, timedelta

from opserve_client._wire.table_values import as_microseconds

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: at for at, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)}
_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DAYS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?|[a-z]{3})[-/.](?P<day>\d\d?)",
    rf"(?P<first>\d\d?)/(?P<second>\d\d?)/{_YEAR}",
    r"(?P<first>\d\d?)[-.] ?(?P<second>\d\d?)[-.] ?(?P<year>\d{4})",  # With a short year, it may be a version.
    rf"{_DAY}[- /]{_MONTH}(?:[- /]|, ){_YEAR}",
    rf"{_MONTH}[- ]{_DAY}(?:[- ]|, ){_YEAR}",
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:[.,](?P<fraction>\d+))?)?\s?(?P<half>[ap]m)?"
_ZONE = r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
_PATTERNS = [re.compile(rf"{_WEEKDAY}{day}(?:(?:t|,? +){_CLOCK}{_ZONE})?", re.ASCII) for day in _DAYS]
_FIRST_SHORT_YEAR = 1969  # A year of two digits is read as POSIX reads it.
# Most values of a column must look like this for a value that is no date to count as a mistake.
LOOKS_LIKE_A_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)($|[ T,]+\d\d?:)"


def _moment(parts: dict[str, str]) -> datetime:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    month = int(parts["month"]) if parts["month"].isdigit() else _MONTH_NUMBERS.get(parts["month"], 0)
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        if hour > 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    microseconds = int(parts["fraction"][:6].ljust(6, "0"))
    clock = hour, int(parts["minute"] or 0), int(parts["seconds"] or 0), microseconds
    return datetime(year, month, int(parts["day"]), *clock)


def read_date(text: str, is_day_first: bool) -> int:
    """Return microseconds since 1970. With no zone, the date is in UTC."""
    spelled = " ".join(text.lower().split())
    for pattern in _PATTERNS:
        match = pattern.fullmatch(spelled)
        if match:
            break
    else:
        raise ValueError(text)
    parts = match.groupdict("")
    if "first" in parts:
        parts["day"] = parts["first" if is_day_first else "second"]
        parts["month"] = parts["second" if is_day_first else "first"]
    offset = timedelta(hours=int(parts["zone_hours"] or 0), minutes=int(parts["zone_minutes"] or 0))
    return as_microseconds(_moment(parts)) - (-offset if parts["sign"] == "-" else offset) // timedelta(microseconds=1)
