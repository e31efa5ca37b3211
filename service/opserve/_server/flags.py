"""The server's flags. The command line, `create_app` and `testing.serve` all read them from here."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from opserve._runtime.settings import ClusterSettings, Settings
from opserve_kernels._api import BACKENDS, NATIVE, suggest, usable_cores, usable_memory

BACKEND = click.Choice(list(BACKENDS), case_sensitive=False)
DEFAULT_CLUSTER_NAME = "opserve"
RAY_MEANING = "The HOST:PORT of the head of a Ray cluster that this machine is a node of, or auto."
OPS_MEANING = "A module's name or a .py file, whose ops are added. It may be repeated."
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_A_DAY = 86_400
_MAX_SHARDS = 1024
_MAX_WORKERS = 256
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_CLUSTER_FLAGS = ("ray", "cluster_name", "shards", "shard_data", "shard_memory_bytes", "shard_threads")
_PROCESS_FLAGS = ("workers", "log_format", *_CLUSTER_FLAGS)
_HTTP_FLAGS = ("port", "keep_alive_seconds")
_LISTENING_FLAGS = ("host", "max_connections", "ssl_certfile", "ssl_keyfile")  # An app applies these to gRPC only.


def _flag(name: str, meaning: str, variable: str | None = None, **options: Any) -> click.Option:
    variable = variable or "OPSERVE_" + name.partition("/")[0].upper().replace("-", "_")
    options.setdefault("show_default", True)
    return click.Option([f"--{name}"], envvar=variable, show_envvar=True, help=meaning, **options)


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


def _origins(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Spell each origin as a browser sends it."""
    origins = []
    for given in ",".join(values).replace(",", " ").split():
        origin = given.lower().removesuffix("/")
        if not _ORIGIN.fullmatch(origin):
            raise click.BadParameter(f"{given!r} is no origin; give a scheme and a host, as https://app.example, or *")
        origins.append(origin.removesuffix(":443" if origin.startswith("https:") else ":80"))
    return tuple(origins)


def _root_path(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._~/-]*", value):
        raise click.BadParameter("it must be a plain path, such as /ml")
    return f"/{value.strip('/')}".removesuffix("/")


FLAGS: list[click.Parameter] = [
    _flag("host", "The address to listen on.", default="127.0.0.1"),
    # Kubernetes sets OPSERVE_PORT to a URL for a service named opserve.
    _flag("port", "The port; 0 picks a free one.", "OPSERVE_HTTP_PORT", default=8000, type=click.IntRange(0, 65535)),
    _flag(
        "workers", "Processes that share the ports, to use more cores.", default=1, type=click.IntRange(1, _MAX_WORKERS)
    ),
    _flag("grpc-port", "Serve gRPC too, on this port; 0 picks a free one.", callback=_grpc_port, metavar="INTEGER"),
    _flag(
        "backend",
        "The back end for ops that name none. With cuda or ort-cuda, models run on the GPU too.",
        default=NATIVE.name,
        type=BACKEND,
    ),
    _flag(
        "threads",
        "Threads for ops and models, shared out among the workers.",
        default=usable_cores,
        type=_POSITIVE,
        show_default="usable cores",
    ),
    _flag("models", "A folder of models, or one ONNX file.", type=click.Path(exists=True, path_type=Path)),
    _flag("model-name", "The name to serve under, when --models holds one model."),
    _flag("allow-code", "Run the Python models and the op libraries that lie in the models folder.", is_flag=True),
    _flag("ops", OPS_MEANING, multiple=True, metavar="MODULE"),
    _flag("strict-readiness", "Start as not ready if any model fails to load, not only if all do.", is_flag=True),
    _flag(
        "poll-seconds", "Look for changed models this often; 0 is never.", default=0, type=click.FloatRange(0, _A_DAY)
    ),
    _flag("data", "A folder that makes resident tensors durable.", type=click.Path(file_okay=False, path_type=Path)),
    _flag("ray", f"Spread keyed tables over shards. {RAY_MEANING}", metavar="ADDRESS"),
    _flag("shards", "The number of shards, which their folder records for good.", type=click.IntRange(1, _MAX_SHARDS)),
    _flag("shard-data", "The shards' folder, at a path that every node reaches.", type=click.Path(path_type=Path)),
    _flag("shard-memory-bytes", "Each shard's memory budget.", default=1 << 31, type=click.IntRange(min=1 << 20)),
    _flag("shard-threads", "Each shard's threads.", default=1, type=_POSITIVE),
    _flag("cluster-name", "Fronts with one name share their shards.", default=DEFAULT_CLUSTER_NAME),
    _flag("max-request-bytes", "The largest body, also after decompression.", default=1 << 30, type=_POSITIVE),
    _flag(
        "max-memory-bytes",
        "The budget for resident tensors, bodies, results and intermediates.",
        default=lambda: usable_memory() // 2,
        type=_POSITIVE,
        show_default="half of the usable memory",
    ),
    _flag(
        "max-device-bytes",
        "What copies of resident tensors may take of the GPU's memory.",
        type=click.IntRange(min=0),
        show_default="half of it",
    ),
    _flag("max-connections", "Open connections; further ones get a 503.", default=4096, type=_POSITIVE),
    _flag(
        "max-queued",
        "Requests that may wait for a thread, a model or the disk.",
        default=1024,
        type=click.IntRange(min=0),
    ),
    _flag("stall-seconds", "How long an upload or a reader may stall.", default=30, type=click.FloatRange(0.1, _A_DAY)),
    # Proxies usually keep an idle connection for 60 s, and must be the first to close it.
    _flag("keep-alive-seconds", "How long an idle connection is kept.", default=75, type=click.IntRange(1, _A_DAY)),
    _flag(
        "drain-seconds", "How long requests get to finish after SIGTERM.", default=20, type=click.FloatRange(0, _A_DAY)
    ),
    _flag("api-key", "The key that gives full access.", callback=_key),
    _flag("read-key", "A key that may compute, but not write a tensor or load a model.", callback=_key),
    _flag("no-auth", "Allow an address other than loopback with no key, open to all who reach it.", is_flag=True),
    _flag(
        "cors-origin", "A site whose pages may call the server. It may be repeated.", multiple=True, callback=_origins
    ),
    _flag("root-path", "The path under which a proxy shows the server.", default="", callback=_root_path),
    _flag("ssl-certfile", "Serve HTTPS with this PEM certificate chain.", type=_FILE),
    _flag("ssl-keyfile", "Its private key, unless that is in the same file.", type=_FILE),
    _flag("log-format", "How log lines are written.", default="text", type=click.Choice(["text", "json"], False)),
    _flag("access-log/--no-access-log", "Log successful requests too.", default=None, show_default="on with json"),
]


def _take_cluster(context: click.Context, flags: dict[str, Any]) -> ClusterSettings | None:
    address, name, shards, data, memory_bytes, threads = [flags.pop(flag) for flag in _CLUSTER_FLAGS]
    if address is None:
        for flag in _CLUSTER_FLAGS:
            if context.get_parameter_source(flag) != ParameterSource.DEFAULT:
                raise click.UsageError(f"--{flag.replace('_', '-')} needs --ray")
        return None
    if shards is None or data is None:
        raise click.UsageError("--ray needs --shards and --shard-data")
    return ClusterSettings(address, name, shards, data.absolute(), memory_bytes, threads)


def settings_of(context: click.Context, **others: Any) -> Settings:
    """Check the parsed flags against each other."""
    flags = context.params | others
    if flags["api_key"] and flags["api_key"] == flags["read_key"]:
        raise click.UsageError("--api-key and --read-key must differ")
    if flags["ssl_keyfile"] and not flags["ssl_certfile"]:
        raise click.UsageError("--ssl-keyfile needs --ssl-certfile")
    if "*" in flags["cors_origin"] and not (flags["api_key"] or flags["read_key"]):
        raise click.UsageError("--cors-origin '*' would let any web page use the server, so it needs a key")
    cluster = _take_cluster(context, flags)
    return Settings(**flags, cluster=cluster)


def _as_words(option: click.Parameter, value: Any) -> list[str]:
    flag = option.opts[0]
    if getattr(option, "is_flag", False):
        if not isinstance(value, bool):
            raise TypeError(f"{option.name} must be True or False, not {value!r}")
        return [flag] if value else option.secondary_opts
    values = value if option.multiple and isinstance(value, list | tuple | set) else [value]
    return [f"{flag}={each}" for each in values]


def _from_keywords(given: Mapping[str, Any], unread: Callable[[str], bool], **others: Any) -> Settings:
    """Read flags that are given in Python. The variable of a flag is passed over if that is given, or `unread`."""
    options = {str(option.name): copy.copy(option) for option in FLAGS}
    words = []
    for name, value in given.items():
        if name not in options:
            raise TypeError(f"there is no flag {name!r}{suggest(name, options)}")
        if value is not None:
            words += _as_words(options[name], value)
    for name, option in options.items():
        if given.get(name) is not None or unread(name):
            option.envvar = None
    try:
        return settings_of(
            click.Command("opserve", params=list(options.values())).make_context("opserve", words), **others
        )
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None


def _refuse(given: Mapping[str, Any], names: tuple[str, ...], why: str) -> None:
    for name in names:
        if given.get(name) is not None:
            raise TypeError(f"{name} {why}")


def _refuse_process_flags(given: Mapping[str, Any]) -> None:
    _refuse(given, _PROCESS_FLAGS, "concerns the whole process, so only `opserve serve` takes it")


def app_settings(given: Mapping[str, Any], authorize: Callable[[Any], Any] | None, ephemeral: bool) -> Settings:
    _refuse_process_flags({"ray": os.environ.get("OPSERVE_RAY") or None, **given})
    _refuse(given, _HTTP_FLAGS, "is a setting of the HTTP server that runs the app, such as uvicorn")
    unread = {*_PROCESS_FLAGS, *_HTTP_FLAGS}
    if authorize is not None:
        _refuse(given, ("api_key", "read_key"), "cannot be given beside authorize, which takes the place of the keys")
        unread |= {"api_key", "read_key"}
    settings = _from_keywords(given, unread.__contains__, authorize=authorize, ephemeral=ephemeral)
    if settings.grpc_port is None:
        _refuse(given, _LISTENING_FLAGS, "is a setting of the HTTP server that runs the app; here it needs grpc_port")
    return settings


def isolated_settings(given: Mapping[str, Any]) -> Settings:
    """Return the settings of a server on a free port, which reads no variable."""
    _refuse_process_flags(given)
    return _from_keywords({"port": 0, **given}, lambda name: True)
