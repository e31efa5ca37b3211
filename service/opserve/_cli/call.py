"""`opserve call`."""

import json
import mmap
from pathlib import Path
from typing import Any

import click
import numpy as np

from opserve._cli.ops import ops_option
from opserve._runtime.errors import StartupError
from opserve._storage.formats.npy import read_npy, write_npy, write_npz
from opserve._tensors.plug_ins import catalogue_with
from opserve_client import Client, OpserveError, is_tensor
from opserve_client._client import DEFAULT_URL
from opserve_client._wire.tensors import NAMES, WireError
from opserve_kernels._api import Array, OpError, find_op, read_number, with_declared_names

url_option = click.option("--url", default=DEFAULT_URL, envvar="OPSERVE_URL", show_default=True, show_envvar=True)
key_option = click.option("--api-key", envvar="OPSERVE_API_KEY", show_envvar=True, help="Either key of the server.")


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
        if text.lower().endswith((".jpg", ".jpeg", ".png", ".webp")):
            return [Path(text).expanduser().read_bytes()]
        return load_npy(Path(text))


def named_values(words: tuple[str, ...]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or name in arguments:
            raise click.UsageError(f"give each argument once, as NAME=VALUE; found {word!r}")
        arguments[name] = value
    return arguments


def _show(result: Any, output: Path | None) -> None:
    if is_tensor(result):
        click.echo(described(result))
    elif output is None:
        tensors = result if isinstance(result, dict) else {"": result}
        for name, tensor in tensors.items():
            heading = f"{name} {NAMES[tensor.dtype]} {list(tensor.shape)}".lstrip()
            click.echo(f"{heading}\n{np.array2string(tensor, separator=', ')}")
    else:
        parts = write_npz(result) if isinstance(result, dict) else write_npy(result)
        with output.open("wb") as file:
            file.writelines(parts)


def described(handle: Any) -> str:
    return f"@{handle.name} is {handle.datatype} {list(handle.shape)}, at version {handle.version}"


@click.command()
@click.argument("op")
@click.argument("arguments", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the result as .npy, or several as .npz.",
)
@url_option
@key_option
@ops_option
def call(
    op: str, arguments: tuple[str, ...], output: Path | None, url: str, api_key: str | None, modules: tuple[str, ...]
) -> None:
    """Run an op on a server: opserve call sum x=a.npy dims=1

    A tensor is a .npy file, an image file, a JSON list, a number, or @name for a resident one.
    """
    try:
        declared = find_op(op, catalogue_with(modules)).op
        parameters = with_declared_names(declared, named_values(arguments))
        names = [name for name in declared.tensor_names if name in parameters and not parameters[name].startswith("@")]
        tensors = {name: _tensor(parameters.pop(name)) for name in names}
        options: Any = {name: parameters.pop(name, None) for name in ("backend", "out")}
        with Client(url, api_key=api_key, timeout=None) as client:
            for name in declared.tensor_names:
                if name in parameters:
                    tensors[name] = client.tensor(parameters.pop(name))
            if declared.function is None:
                _show(client._op(op, tensors, parameters, options), output)
            else:
                _show(client.call(op, **(options | tensors | parameters)), output)
    except (StartupError, OpError, OpserveError, WireError, OSError) as error:
        raise click.ClickException(str(error)) from None
