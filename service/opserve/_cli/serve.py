"""`opserve serve`."""

import contextlib
import signal
import sys
from typing import Any

import click

from opserve._cli.cluster import require_ray
from opserve._runtime.errors import StartupError
from opserve._server.flags import FLAGS, settings_of


@click.command(params=FLAGS)
def serve(**flags: Any) -> None:
    """Start the server."""
    if flags["ray"] is not None:
        require_ray()
    settings = settings_of(click.get_current_context())
    # This holds until it serves. A container's first process has no default action.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # The other commands start faster without the server's modules.
    from opserve._cli.process import run_alone
    from opserve._cli.supervisor import supervise

    try:
        with contextlib.suppress(KeyboardInterrupt):
            (run_alone if settings.workers == 1 else supervise)(settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
