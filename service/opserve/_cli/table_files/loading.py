"""Loads a file into a table. The whole file is checked first, so a fault late in it changes nothing."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import click
import numpy as np

from opserve._cli.files import CSV, JSON_LINES, PARQUET, SAFETENSORS, progress_bar
from opserve._cli.table_files.rows import Choice, Piece, Rows, SafetensorsRows
from opserve._storage.formats.table_schema import (
    KEY,
    ColumnType,
    Schema,
    read_schema,
    schema_document,
    schema_in,
    validity_of,
)
from opserve._tables.columns import tensor_name
from opserve._tables.verbs import VERBS
from opserve._tables.writing import checked_write
from opserve_client import Client, NotFoundError, _table_calls
from opserve_client._calls import Call, direct
from opserve_client._wire.tensors import canonical
from opserve_kernels._api import FP32, Array, InvalidArgumentError, suggest

EMBEDDING = "embedding"
_EMBEDDED_ROWS = 256
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")


class Options(NamedTuple):
    key: str
    choices: Mapping[str, Choice]
    only: Sequence[str]
    skip: Sequence[str]
    embed: tuple[str, str] | None  # This has a column of the file, and a model.


def with_pyarrow(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except ImportError:
        raise click.ClickException(
            "this file needs PyArrow: pip install pyarrow, or opserve's extra [parquet]"
        ) from None


def _open(path: Path, key: str) -> Rows:
    suffix = path.suffix.lower()
    if suffix == SAFETENSORS:
        return SafetensorsRows(path)
    if suffix in _COMPRESSED:
        suffix = Path(path.stem).suffix.lower()
    if path.is_dir() or suffix in PARQUET:
        file = with_pyarrow("parquet").ParquetFile(path, key)
    elif suffix in CSV:
        file = with_pyarrow("csv_file").CsvFile(path, key)
    elif suffix in JSON_LINES:
        file = with_pyarrow("json_lines").JsonLinesFile(path)
    else:
        kinds = f"{PARQUET[0]}, {CSV[0]}, {JSON_LINES[0]} or {SAFETENSORS}"
        raise click.UsageError(f"a table comes from a {kinds} file, not {path.name}")
    rows: Rows = with_pyarrow("survey").SurveyedRows(file)
    return rows


def _spelled_as_in(names: Sequence[str], name: str) -> str | None:
    """Return the name itself, or the only one that differs from it in letter case alone."""
    alike = [each for each in names if each.casefold() == name.casefold()]
    return name if name in names else alike[0] if len(alike) == 1 else None


def _file_column(names: Sequence[str], name: str, option: str) -> str:
    found = _spelled_as_in(names, name)
    if found is None:
        raise ValueError(
            f"it has no column {name!r}; say with {option} which of {', '.join(names)[:500]} is meant"
            + suggest(name, names)
        )
    return found


def _existing_schema(client: Client, name: str) -> Schema | None:
    try:
        return client._run(_table_calls.describe(name, schema_in), None)
    except NotFoundError:
        return None


class _Loader:
    def __init__(self, client: Client, name: str, path: Path, options: Options) -> None:
        self._client = client
        self._name = name
        self._options = options
        self._rows = _open(path, options.key)
        names = self._rows.names
        if len(set(names)) < len(names):
            raise ValueError(f"two of its columns are named {next(each for each in names if names.count(each) > 1)!r}")
        self._existing = _existing_schema(client, name)
        self._key = _file_column(names, options.key, "--key")
        self._embedded = options.embed and _file_column(names, options.embed[0], "--embed")
        self._targets = self._find_targets()
        self.schema = self._find_schema()

    def _find_targets(self) -> dict[str, str]:
        """Return the table's name for each column of the file that is loaded."""
        names = self._rows.names
        only = [_file_column(names, name, "--only") for name in self._options.only]
        skipped = [_file_column(names, name, "--skip") for name in self._options.skip]
        targets = {self._key: KEY}
        for name in names:
            if name == self._key or name in skipped or (only and name not in only):
                continue
            target = name if self._existing is None else _spelled_as_in(list(self._existing), name)
            if target is None:
                raise ValueError(f"the table has no column {name!r}; add it to the table, or leave it out with --skip")
            if target in targets.values() or (self._embedded and target == EMBEDDING):
                raise ValueError(f"its column {name!r} would take the place of another; leave it out with --skip")
            targets[name] = target
        return targets

    def _choice(self, target: str, given: Choice | None) -> Choice | None:
        existing = self._existing and self._existing.get(target)
        if not existing:
            return given
        if given and (given.datatype != existing.datatype or given.nullable > existing.nullable):
            raise ValueError(f"the table's column {target!r} is {existing}, which --column cannot change")
        return Choice(existing.datatype, given and given.spelling, existing.nullable, existing)

    def _column_type(self, target: str, found: ColumnType, choice: Choice | None) -> ColumnType:
        if choice and choice.existing:
            if found.declared_shape != choice.existing.declared_shape:
                raise ValueError(f"its column {target!r} is {found}, but the table's is {choice.existing}")
            return choice.existing
        if target == KEY:
            datatype = choice.datatype if choice else found.datatype
            return ColumnType(datatype if choice or datatype in ("BYTES", "UINT64") else "INT64", found.declared_shape)
        return ColumnType(choice.datatype, found.declared_shape, found.nullable or choice.nullable) if choice else found

    def _embedding_type(self, given: Choice | None) -> ColumnType:
        if self._existing is not None and EMBEDDING not in self._existing:
            raise ValueError(f"the table has no column {EMBEDDING!r} for --embed to fill")
        found = ColumnType("FP32", self._embed(["a"]).shape[1:])
        return self._column_type(EMBEDDING, found, self._choice(EMBEDDING, given))

    def _find_schema(self) -> Schema:
        """Return the types of the columns that are written."""
        known = [*self._targets, *([EMBEDDING] if self._embedded else [])]
        given = {_file_column(known, name, "--column"): choice for name, choice in self._options.choices.items()}
        choices = {name: self._choice(target, given.get(name)) for name, target in self._targets.items()}
        if self._embedded:
            choices[self._embedded] = choices.get(self._embedded) or Choice("BYTES")
        found = self._rows.survey(choices, self._key)
        if found[self._key].declared_shape or found[self._key].datatype in ("BOOL", "TIMESTAMP"):
            raise ValueError(f"the keys must be integers or text, not {found[self._key]}")
        schema = {
            target: self._column_type(target, found[name], choices[name]) for name, target in self._targets.items()
        }
        if self._embedded:
            if found[self._embedded]._replace(nullable=False) != ColumnType("BYTES"):
                raise ValueError(f"--embed needs a column of text, and {self._embedded!r} is {found[self._embedded]}")
            schema[EMBEDDING] = self._embedding_type(given.get(EMBEDDING))
        return read_schema(schema_document(schema))

    def _embed(self, texts: list[str]) -> Array:
        assert self._options.embed is not None
        return self._client.embed(self._options.embed[1], texts, input_type="document")

    def _embeddings(self, texts: Array) -> Array:
        """A row with no text gets zeros."""
        vectors = np.zeros((len(texts), *self.schema[EMBEDDING].shape), FP32)
        rows = np.flatnonzero(texts != b"")
        if rows.size:
            vectors[rows] = self._embed([text.decode() for text in texts[rows]])
        return vectors

    def _tensors(self, piece: Piece) -> dict[str, Array]:
        if self._key in piece.valid:
            raise ValueError(f"{piece.unit} {piece.numbers[int(piece.valid[self._key].argmin())]} has no key")
        tensors = {}
        for name, target in self._targets.items():
            column = self.schema[target]
            values = piece.values[name]
            if target == KEY and values.dtype.kind == "f":  # This is what pandas makes of integers beside a gap.
                values = _whole_keys(values, piece)
            tensors[tensor_name(target)] = values
            if name in piece.valid and (column.nullable or not column.is_text):  # Otherwise it is the empty text.
                tensors[tensor_name(validity_of(target))] = piece.valid[name]
        return tensors

    def _check(self, tensors: Mapping[str, Array], piece: Piece) -> Array:
        """Check some rows as the server will, and return their keys."""

        def keys_of(start: int, stop: int) -> Array:
            try:
                some = {name: tensor[start:stop] for name, tensor in tensors.items()}
                return checked_write(VERBS["upsert"], self.schema, some).keys
            except InvalidArgumentError as error:
                problem = str(error).replace("columns.", "", 1).replace("[0]", "", 1).replace("[0, ", "[", 1)
                if stop - start == 1:
                    raise ValueError(f"in {piece.unit} {piece.numbers[start]}, {problem}") from None
            middle = (start + stop) // 2
            return np.concatenate([keys_of(start, middle), keys_of(middle, stop)])

        return keys_of(0, len(piece.numbers))

    def check(self) -> tuple[int, int]:
        """Return how many rows the file has, and how many distinct keys."""
        keys = [self._check(self._tensors(piece), piece) for piece in self._rows.pieces()]
        every = np.concatenate(keys) if keys else np.empty(0)
        return every.size, len(set(every)) if self.schema[KEY].is_text else np.unique(every).size

    def load(self) -> Iterator[int]:
        """Make the table if need be, and write the rows. Yield the number of rows of each write."""
        if self._existing is None:
            document = schema_document(self.schema)
            self._client.create_table(self._name, document["columns"], document["key_datatype"])
        for piece in self._rows.pieces():
            tensors = self._tensors(piece)
            if self._embedded:
                texts = piece.values[self._embedded]
                for at in range(0, len(texts), _EMBEDDED_ROWS):
                    some = {name: tensor[at : at + _EMBEDDED_ROWS] for name, tensor in tensors.items()}
                    yield self._write(
                        some | {tensor_name(EMBEDDING): self._embeddings(texts[at : at + _EMBEDDED_ROWS])}
                    )
            else:
                yield self._write(tensors)

    def _write(self, tensors: Mapping[str, Array]) -> int:
        sent = {name: canonical(tensor) for name, tensor in tensors.items()}
        request = direct(f"{_table_calls.table_path(self._name)}/upsert", sent, writes=True)
        return self._client._run(Call(request, lambda response: len(sent["keys"])), None)


def _whole_keys(keys: Array, piece: Piece) -> Array:
    is_whole = (keys == np.trunc(keys)) & (np.abs(keys) <= 2 ** (np.finfo(keys.dtype).nmant + 1))
    if not is_whole.all():
        at = int(is_whole.argmin())
        raise ValueError(
            f"in {piece.unit} {piece.numbers[at]}, the key {keys[at]} is no exact integer; --column can make it BYTES"
        )
    return keys.astype(np.int64)


def load_table(client: Client, name: str, path: Path, options: Options) -> None:
    loader = _Loader(client, name, path, options)
    row_count, key_count = loader.check()
    for column, column_type in loader.schema.items():
        click.echo(f"  {column}: {column_type}")
    done = 0
    with progress_bar(name) as progress:
        for count in loader.load():
            done += count
            progress(done, row_count)
    table = client.table(name)
    duplicates = f"; {row_count - key_count} of its keys were duplicates, and the last row of each won"
    click.echo(f"the file had {row_count} rows{duplicates if key_count < row_count else ''}")
    click.echo(f"the table {name} has {table.count()} rows, at version {table.version}")
