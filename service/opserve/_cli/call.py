"""`opserve call`."""

import json
import mmap
from pathlib import Path
from typing import Any

import click
import numpy as np

from opserve._bodies.npy import read_npy, write_npy
from opserve_client import Client, OpserveError
from opserve_client._client import DEFAULT_URL
from opserve_client._wire.tensors import NAMES, WireError
from opserve_kernels import OpError
from opserve_kernels._catalogue import find
from opserve_kernels._catalogue.parameters import read_number
from opserve_kernels._datatypes import Array

url_option = click.option("--url", default=DEFAULT_URL, envvar="OPSERVE_URL", show_default=True, show_envvar=True)


def load_npy(path: Path) -> Array:
    try:
        with path.expanduser().open("rb") as file:
            return read_npy(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot read {path}: {error}") from None


def _tensor(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith("[") else read_number(text)
    except ValueError:
        return load_npy(Path(text))


def _named(words: tuple[str, ...]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or name in arguments:
            raise click.UsageError(f"give each argument once, as NAME=VALUE; found {word!r}")
        arguments[name] = value
    return arguments


@click.command()
@click.argument("op")
@click.argument("arguments", nargs=-1)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Save the result as a .npy file.")
@url_option
def call(op: str, arguments: tuple[str, ...], output: Path | None, url: str) -> None:
    """Run an op on a server: opserve call sum x=a.npy dims=1

    A tensor is a .npy file, a JSON list or a number.
    """
    parameters = _named(arguments)
    try:
        names = [tensor.name for tensor in find(op).op.tensors if tensor.name in parameters]
        tensors = {name: _tensor(parameters.pop(name)) for name in names}
        with Client(url, timeout=None) as client:
            result = client._op(op, tensors, parameters, {"backend": parameters.pop("backend", None)})
        if output is None:
            click.echo(f"{NAMES[result.dtype]} {list(result.shape)}\n{np.array2string(result, separator=', ')}")
        else:
            parts = write_npy(result)
            with output.open("wb") as file:
                file.writelines(parts)
    except (OpError, OpserveError, WireError, OSError) as error:
        raise click.ClickException(str(error)) from None
