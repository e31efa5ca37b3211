"""`opserve put`."""

from collections.abc import Mapping
from pathlib import Path

import click

from opserve._cli.call import described, key_option, load_npy, url_option
from opserve._cli.files import (
    PARQUET,
    SAFETENSORS,
    SafetensorsFile,
    parquet,
    progress_bar,
    rows_per_piece,
    table_option,
)
from opserve._storage.formats.table_schema import KEY
from opserve_client import Client, OpserveError
from opserve_kernels._api import INT64, INTEGERS, NAMES, UINT64, Array, TensorSpec


def _load_tensor(name: str, file: Path, key: str | None) -> Array:
    if file.suffix.lower() == PARQUET:
        raise click.UsageError("a .parquet file holds a table; add --table")
    if file.suffix.lower() != SAFETENSORS:
        return load_npy(file)
    source = SafetensorsFile(file)
    if not key:
        key = next(iter(source.specs)) if len(source.specs) == 1 else name
    if key not in source.specs:
        raise ValueError(
            f"it has no tensor {key!r}; choose among {', '.join(source.specs)[:500]} with --key, or add --table"
        )
    return source.tensor(key)


def _check_columns(specs: Mapping[str, TensorSpec], key: str) -> None:
    if key not in specs:
        raise ValueError(f"it has no column {key!r}; say with --key which of {', '.join(specs)[:500]} has the keys")
    if specs[key].dtype not in INTEGERS or len(specs[key].shape) != 1:
        raise ValueError(
            f"the keys must be a vector of integers, not {NAMES[specs[key].dtype]} {list(specs[key].shape)}"
        )
    for name, (_, shape) in specs.items():
        if shape[:1] != specs[key].shape:
            raise ValueError(f"there are {specs[key].shape[0]} keys, but the column {name!r} has shape {list(shape)}")


def _put_table(client: Client, name: str, file: Path, key: str) -> str:
    if file.suffix.lower() not in (SAFETENSORS, PARQUET):
        raise click.UsageError(f"a table comes from a {SAFETENSORS} or a {PARQUET} file, not {file.name}")
    source = parquet().ParquetRows(file) if file.suffix.lower() == PARQUET else SafetensorsFile(file)
    _check_columns(source.specs, key)
    rows = rows_per_piece(source.specs)
    sent = 0
    for _ in source.pieces(rows):  # A fault late in the file must not leave half a table.
        pass
    columns = {column: (dtype, shape[1:]) for column, (dtype, shape) in source.specs.items() if column != key}
    table = client.create_table(name, columns, UINT64 if source.specs[key].dtype == UINT64 else INT64)
    with progress_bar(name) as progress:
        for piece in source.pieces(rows):
            keys = piece.pop(key)
            table.upsert(keys, piece)
            sent += len(keys)
            progress(sent, source.specs[key].shape[0])
    return f"the table {name} has {table.count()} rows, at version {table.version}"


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@table_option
@click.option("--key", help=f"The file's column of keys ({KEY} by default), or the one of its tensors to upload.")
@click.option(
    "--if-version", type=int, help="Write a tensor only over this version; 0 means that the name must be new."
)
@url_option
@key_option
def put(
    name: str, file: Path, is_table: bool, key: str | None, if_version: int | None, url: str, api_key: str | None
) -> None:
    """Upload a resident tensor (.npy, .safetensors), or upsert a table's rows (.safetensors, .parquet).

    A table that does not exist is made, with the file's schema.
    """
    if is_table and if_version is not None:
        raise click.UsageError("a table goes in many writes, so it takes no --if-version")
    try:
        with Client(url, api_key=api_key, timeout=None) as client:
            if is_table:
                click.echo(_put_table(client, name, file, key or KEY))
                return
            tensor = _load_tensor(name, file, key)
            with progress_bar(name) as progress:
                handle = client.put(name, tensor, if_version=if_version, progress=progress)
    except OpserveError as error:
        raise click.ClickException(str(error)) from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot read {file}: {error}") from None
    click.echo(described(handle))
