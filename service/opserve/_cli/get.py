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
from opserve._cli.files import JSON_LINES, NPY, PARQUET, SAFETENSORS, progress_bar, table_option
from opserve._cli.table_files.saving import check_writable, convert
from opserve._storage.formats import npy, safetensors
from opserve._storage.formats.table_schema import KEY, schema_in, stored_columns
from opserve._tables.columns import tensor_name
from opserve_client import Client, OpserveError, _table_calls
from opserve_client._calls import Call
from opserve_client._transport import Request
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import Description, descriptions, parameters_of
from opserve_client._wire.table_values import COLUMN_PREFIX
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
    renamed: Mapping[str, str],
    progress: Callable[[int, int], object],
    header: bytes,
    read: Callable[[int], bytes],
) -> None:
    """Copy a binary reply's tensors to their places in a file. In a file of no known kind, they stay in order."""
    outputs = descriptions(parse_object(header), "outputs")
    names = [renamed.get(each.name, each.name.removeprefix(COLUMN_PREFIX)) for each in outputs]
    sizes = [each.binary_size or 0 for each in outputs]
    starts = [sum(sizes[:at]) for at in range(len(sizes))]
    head = b""
    with _writing(path):
        if path.suffix.lower() in (NPY, SAFETENSORS):
            specs = {name: TensorSpec(each.dtype, each.shape) for name, each in zip(names, outputs, strict=True)}
            head, places = _layout(specs, path.suffix.lower())
            starts = [places[name] for name in names]
        path.write_bytes(head)
    done = 0
    for start, size in zip(starts, sizes, strict=True):
        for at in range(0, size, _PIECE_BYTES):
            piece = read(min(_PIECE_BYTES, size - at))
            with _writing(path), path.open("r+b") as file:
                file.seek(start + at)
                file.write(piece)
            done += len(piece)
            progress(done, sum(sizes))


def _download(client: Client, route: str, path: Path, renamed: Mapping[str, str]) -> tuple[list[Description], str]:
    """Return the tensors that were written, and their version."""
    with progress_bar("downloading") as progress:
        request = Request("GET", route, receive=partial(_receive, path, renamed, progress))
        header = client._run(Call(request, lambda reply: parse_object(reply.body[: reply.header_length])), None)
    return descriptions(header, "outputs"), parameters_of(header)["versions"].partition(":")[2]


def _get_table(client: Client, name: str, path: Path, key: str) -> str:
    schema = client._run(_table_calls.describe(name, schema_in), None)
    check_writable(schema, path.suffix.lower(), key)
    download = path if path.suffix.lower() == SAFETENSORS else path.with_name("download")
    outputs, version = _download(client, f"{_table_calls.table_path(name)}/rows", download, {"keys": key})
    expected = {tensor_name(stored): column.dtype for stored, column in stored_columns(schema).items()}
    if {each.name: each.dtype for each in outputs} != expected:
        raise ValueError("the table's columns changed as the download began; try again")
    if download != path:
        convert(download, outputs, schema, key, path)
    return version


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@table_option
@click.option("--key", help=f"The name in the file of a table's keys ({KEY} by default), or of the tensor (NAME).")
@url_option
@key_option
def get(name: str, file: Path, is_table: bool, key: str | None, url: str, api_key: str | None) -> None:
    """Download a resident tensor (.npy, .safetensors) or a table (.parquet, .jsonl, .safetensors), at one version."""
    suffix = file.suffix.lower()
    if is_table and suffix not in (SAFETENSORS, *PARQUET, *JSON_LINES):
        raise click.UsageError(f"a table goes in a {PARQUET[0]}, a {JSON_LINES[0]} or a {SAFETENSORS} file")
    if not is_table and suffix not in (SAFETENSORS, NPY):
        raise click.UsageError(f"a tensor goes in a {SAFETENSORS} or a {NPY} file")
    # The file takes its name only when it is whole, so a failed download never spoils an earlier backup.
    with _writing(file), tempfile.TemporaryDirectory(dir=file.parent, prefix=".opserve-") as folder:
        staged = Path(folder, file.name)
        try:
            with Client(url, api_key=api_key, timeout=None) as client:
                if is_table:
                    version = _get_table(client, name, staged, key or KEY)
                else:
                    name = name.removeprefix("@")
                    _, version = _download(client, f"/v2/tensors/{quote(name, safe='')}", staged, {"out": key or name})
        except OpserveError as error:
            raise click.ClickException(str(error)) from None
        with staged.open("rb") as whole:
            os.fsync(whole.fileno())
        staged.replace(file)
    click.echo(f"{file} has {name} at version {version}")
