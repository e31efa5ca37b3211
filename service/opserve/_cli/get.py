"""`opserve get`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

import click

from opserve._cli.call import key_option, url_option
from opserve._cli.files import (
    NPY,
    PARQUET,
    SAFETENSORS,
    SafetensorsFile,
    parquet,
    progress_bar,
    rows_per_piece,
    table_option,
)
from opserve._storage.formats import npy, safetensors
from opserve._storage.formats.table_schema import KEY
from opserve._tables.verbs import COLUMN_PREFIX
from opserve_client import Client, OpserveError
from opserve_client._calls import Call, response_parameters
from opserve_client._transport import Request
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import descriptions
from opserve_client._wire.tensors import BYTES, DATATYPES
from opserve_kernels._api import BF16, TensorSpec

_PIECE_BYTES = 1 << 22


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Report a file error as the command's own, so that the SDK does not take it for a connection error and retry."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot write {path.name}: {error}") from None


def _layout(specs: Mapping[str, TensorSpec], suffix: str) -> tuple[bytes, Mapping[str, int]]:
    """Return the header of the file that the download goes to, and where each tensor starts in it."""
    if any(spec.dtype == BYTES for spec in specs.values()):
        raise ValueError("it cannot hold BYTES")
    if suffix == PARQUET:
        parquet().check_writable(specs)
    if suffix == SAFETENSORS and any(spec.dtype == DATATYPES["COMPLEX128"] for spec in specs.values()):
        raise ValueError(
            f"no other program reads COMPLEX128 from a {SAFETENSORS} file;"
            f" use a {NPY} file for a tensor, or the SDK's table.rows() for a table"
        )
    if suffix != NPY:
        return safetensors.write_header(specs)
    [(name, spec)] = specs.items()
    if spec.dtype == BF16:
        raise ValueError(f"a {NPY} file cannot hold BF16; use a {SAFETENSORS} file")
    header = npy.write_header(*spec)
    return header, {name: len(header)}


def _receive(
    path: Path,
    suffix: str,
    renamed: Mapping[str, str],
    progress: Callable[[int, int], object],
    header: bytes,
    read: Callable[[int], bytes],
) -> None:
    """Copy a binary reply's tensors to their places in a file, a piece at a time."""
    outputs = descriptions(parse_object(header), "outputs")
    specs = {
        renamed.get(each.name, each.name.removeprefix(COLUMN_PREFIX)): TensorSpec(each.dtype, each.shape)
        for each in outputs
    }
    with _writing(path):
        if len(specs) < len(outputs):
            raise ValueError("--key is the name of another column")
        head, starts = _layout(specs, suffix)
        path.write_bytes(head)
    done = 0
    total = sum(spec.nbytes for spec in specs.values())
    for name, spec in specs.items():
        for at in range(0, spec.nbytes, _PIECE_BYTES):
            piece = read(min(_PIECE_BYTES, spec.nbytes - at))
            with _writing(path), path.open("r+b") as file:
                file.seek(starts[name] + at)
                file.write(piece)
            done += len(piece)
            progress(done, total)


def _convert_to_parquet(source: Path, target: Path, key: str) -> Path:
    file = SafetensorsFile(source)
    specs = {key: file.specs[key], **file.specs}
    parquet().write_parquet(target, specs, file.pieces(16 * rows_per_piece(specs)))
    return target


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@table_option
@click.option("--key", help=f"The name in the file of a table's keys ({KEY} by default), or of the tensor (NAME).")
@url_option
@key_option
def get(name: str, file: Path, is_table: bool, key: str | None, url: str, api_key: str | None) -> None:
    """Download a resident tensor (.npy, .safetensors) or a table (.safetensors, .parquet), as of one version."""
    suffixes = (SAFETENSORS, PARQUET if is_table else NPY)
    suffix = file.suffix.lower()
    if suffix not in suffixes:
        raise click.UsageError(f"a {'table' if is_table else 'tensor'} goes in a {' or a '.join(suffixes)} file")
    name = name if is_table else name.removeprefix("@")
    route = f"/v2/tables/{quote(name, safe='')}/rows" if is_table else f"/v2/tensors/{quote(name, safe='')}"
    renamed = {"keys": key or KEY, "out": key or name}
    # The file takes its name only when it is whole, so a failed download never spoils an earlier backup.
    with _writing(file), tempfile.TemporaryDirectory(dir=file.parent, prefix=".opserve-") as folder:
        staged = Path(folder, file.name)
        try:
            with Client(url, api_key=api_key, timeout=None) as client, progress_bar(name) as progress:
                request = Request("GET", route, receive=partial(_receive, staged, suffix, renamed, progress))
                versions = client._run(Call(request, response_parameters), None)["versions"]
        except OpserveError as error:
            raise click.ClickException(str(error)) from None
        if suffix == PARQUET:
            staged = _convert_to_parquet(staged, Path(folder, "converted"), renamed["keys"])
        with staged.open("rb") as whole:
            os.fsync(whole.fileno())
        staged.replace(file)
    click.echo(f"{file} has {name} at version {versions.partition(':')[2]}")
