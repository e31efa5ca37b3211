"""`opserve serve`."""

import contextlib
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from opserve._cli.cluster import DEFAULT_NAME, RAY_MEANING, require_ray
from opserve._errors import StartupError
from opserve._settings import ClusterSettings, Settings
from opserve_kernels._api import BACKENDS, NATIVE, usable_cores, usable_memory

BACKEND = click.Choice(list(BACKENDS), case_sensitive=False)
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_A_DAY = 86_400
_MAX_SHARDS = 1024
_CLUSTER_FLAGS = ("ray", "cluster_name", "shards", "shard_data", "shard_memory_bytes", "shard_threads")


def _flag(name: str, meaning: str, variable: str | None = None, **options: Any) -> Callable[[Any], Any]:
    variable = variable or "OPSERVE_" + name.partition("/")[0].upper().replace("-", "_")
    options.setdefault("show_default", True)
    return click.option(f"--{name}", envvar=variable, show_envvar=True, help=meaning, **options)


def _key(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    key = value and value.strip()  # One that was read from a file often ends in a line break.
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise click.BadParameter("a key must be printable ASCII, and not empty")
    return key


def _grpc_port(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    if value.startswith("tcp://"):
        click.echo("OPSERVE_GRPC_PORT holds the URL of a Kubernetes service, so gRPC stays off", err=True)
        return None
    return int(click.IntRange(0, 65535)(value, parameter, context))


def _take_cluster(flags: dict[str, Any]) -> ClusterSettings | None:
    given = [flags.pop(name) for name in _CLUSTER_FLAGS]
    address, name, shards, data, memory_bytes, threads = given
    if address is None:
        for flag in _CLUSTER_FLAGS:
            if click.get_current_context().get_parameter_source(flag) != ParameterSource.DEFAULT:
                raise click.UsageError(f"--{flag.replace('_', '-')} needs --ray")
        return None
    require_ray()
    if shards is None or data is None:
        raise click.UsageError("--ray needs --shards and --shard-data")
    return ClusterSettings(address, name, shards, data.absolute(), memory_bytes, threads)


@click.command()
@_flag("host", "The address to listen on.", default="127.0.0.1")
# Kubernetes sets OPSERVE_PORT to a URL for a service named opserve.
@_flag("port", "The port; 0 picks a free one.", "OPSERVE_HTTP_PORT", default=8000, type=click.IntRange(0, 65535))
@_flag("grpc-port", "Serve gRPC too, on this port; 0 picks a free one.", callback=_grpc_port, metavar="INTEGER")
@_flag(
    "backend",
    "The back end for ops that name none. With cuda or ort-cuda, models run on the GPU too.",
    default=NATIVE.name,
    type=BACKEND,
)
@_flag("threads", "Threads for one op or model.", default=usable_cores, type=_POSITIVE, show_default="usable cores")
@_flag("models", "A folder of models, or one ONNX file.", type=click.Path(exists=True, path_type=Path))
@_flag("model-name", "The name to serve under, when --models holds one model.")
@_flag("strict-readiness", "Start as not ready if any model fails to load, not only if all do.", is_flag=True)
@_flag("poll-seconds", "Look for changed models this often; 0 is never.", default=0, type=click.FloatRange(0, _A_DAY))
@_flag("data", "A folder that makes resident tensors durable.", type=click.Path(file_okay=False, path_type=Path))
@_flag("ray", f"Spread keyed tables over shards. {RAY_MEANING}", metavar="ADDRESS")
@_flag("shards", "The number of shards, which their folder records for good.", type=click.IntRange(1, _MAX_SHARDS))
@_flag("shard-data", "The shards' folder, at a path that every node reaches.", type=click.Path(path_type=Path))
@_flag("shard-memory-bytes", "Each shard's memory budget.", default=1 << 31, type=click.IntRange(min=1 << 20))
@_flag("shard-threads", "Each shard's threads.", default=1, type=_POSITIVE)
@_flag("cluster-name", "Fronts with one name share their shards.", default=DEFAULT_NAME)
@_flag("max-request-bytes", "The largest body, also after decompression.", default=1 << 30, type=_POSITIVE)
@_flag(
    "max-memory-bytes",
    "The budget for resident tensors, bodies, results and intermediates.",
    default=lambda: usable_memory() // 2,
    type=_POSITIVE,
    show_default="half of the usable memory",
)
@_flag(
    "max-device-bytes",
    "What copies of resident tensors may take of the GPU's memory.",
    type=click.IntRange(min=0),
    show_default="half of it",
)
@_flag("max-connections", "Open connections; further ones get a 503.", default=4096, type=_POSITIVE)
@_flag(
    "max-queued", "Requests that may wait for a worker, a model or the disk.", default=1024, type=click.IntRange(min=0)
)
@_flag("stall-seconds", "How long an upload or a reader may stall.", default=30, type=click.FloatRange(0.1, _A_DAY))
@_flag("drain-seconds", "How long requests get to finish after SIGTERM.", default=20, type=click.FloatRange(0, _A_DAY))
@_flag("api-key", "The key that gives full access.", callback=_key)
@_flag("read-key", "A key that may compute, but not write a tensor or load a model.", callback=_key)
@_flag("no-auth", "Allow an address other than loopback with no key, open to all who reach it.", is_flag=True)
@_flag("ssl-certfile", "Serve HTTPS with this PEM certificate chain.", type=_FILE)
@_flag("ssl-keyfile", "Its private key, unless that is in the same file.", type=_FILE)
@_flag("log-format", "How log lines are written.", default="text", type=click.Choice(["text", "json"], False))
@_flag("access-log/--no-access-log", "Log successful requests too.", default=None, show_default="on with json")
def serve(**flags: Any) -> None:
    """Start the server."""
    if flags["api_key"] and flags["api_key"] == flags["read_key"]:
        raise click.UsageError("--api-key and --read-key must differ")
    if flags["ssl_keyfile"] and not flags["ssl_certfile"]:
        raise click.UsageError("--ssl-keyfile needs --ssl-certfile")
    cluster = _take_cluster(flags)
    # This holds until it serves. A container's first process has no default action.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from opserve._cli.process import run_server  # The other commands start faster without the server's modules.

    try:
        with contextlib.suppress(KeyboardInterrupt):
            run_server(Settings(**flags, cluster=cluster))
    except StartupError as error:
        raise click.ClickException(str(error)) from None


def settings_for_folder(models: Path) -> Settings:
    """Return what a server of this folder would have, on the CPU, and with neither a data folder nor a cluster."""
    flags = serve.make_context("serve", ["--models", str(models), "--backend", NATIVE.name]).params
    own = {name: value for name, value in flags.items() if name not in _CLUSTER_FLAGS}
    return replace(Settings(**own), data=None)
