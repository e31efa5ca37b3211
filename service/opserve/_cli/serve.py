"""`opserve serve`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opserve._errors import StartupError
from opserve._settings import Settings
from opserve_kernels._engine import BACKENDS, NATIVE
from opserve_kernels._machine import usable_cores, usable_memory

BACKEND = click.Choice(list(BACKENDS), case_sensitive=False)
_POSITIVE = click.IntRange(min=1)


def _flag(name: str, meaning: str, variable: str | None = None, **options: Any) -> Callable[[Any], Any]:
    variable = variable or "OPSERVE_" + name.upper().replace("-", "_")
    options.setdefault("show_default", True)
    return click.option(f"--{name}", envvar=variable, show_envvar=True, help=meaning, **options)


@click.command()
@_flag("host", "The address to listen on.", default="127.0.0.1")
# Kubernetes sets OPSERVE_PORT to a URL for a service named opserve.
@_flag("port", "The port; 0 picks a free one.", "OPSERVE_HTTP_PORT", default=8000, type=click.IntRange(0, 65535))
@_flag("backend", "The back end for ops that name none.", default=NATIVE, type=BACKEND)
@_flag("threads", "Threads for one op or model.", default=usable_cores, type=_POSITIVE, show_default="usable cores")
@_flag("models", "A folder of models, or one ONNX file.", type=click.Path(exists=True, path_type=Path))
@_flag("model-name", "The name to serve under, when --models holds one model.")
@_flag("data", "A folder that makes resident tensors durable.", type=click.Path(file_okay=False, path_type=Path))
@_flag("max-request-bytes", "The largest body, also after decompression.", default=1 << 30, type=_POSITIVE)
@_flag(
    "max-memory-bytes",
    "The budget for resident tensors and results.",
    default=lambda: usable_memory() // 2,
    type=_POSITIVE,
    show_default="half of the usable memory",
)
@_flag("no-auth", "Allow an address other than loopback, open to all who reach it.", is_flag=True)
def serve(**flags: Any) -> None:
    """Start the server."""
    from opserve._http.server import serve  # The other commands start faster without the web framework.

    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(Settings(**flags))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
