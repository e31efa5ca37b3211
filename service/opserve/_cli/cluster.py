"""`opserve cluster`."""

import importlib.util

import click

from opserve._runtime.errors import StartupError
from opserve._server.flags import DEFAULT_CLUSTER_NAME, RAY_MEANING


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise click.ClickException("--ray needs Ray, which the extra brings: pip install 'opserve[ray]'")


@click.group()
def cluster() -> None:
    """Manage the shards of keyed tables on a Ray cluster."""


@cluster.command()
@click.option("--ray", "address", required=True, envvar="OPSERVE_RAY", show_envvar=True, help=RAY_MEANING)
@click.option(
    "--cluster-name",
    default=DEFAULT_CLUSTER_NAME,
    envvar="OPSERVE_CLUSTER_NAME",
    show_default=True,
    show_envvar=True,
    help="The name that the fronts were given.",
)
def stop(address: str, cluster_name: str) -> None:
    """End the shards, and keep their data. The next front that starts brings them back."""
    require_ray()
    from opserve._tables.cluster.membership import stop_cluster

    try:
        count = stop_cluster(address, cluster_name)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"stopped {count} shards" if count else f"the cluster {cluster_name!r} has no shards running")
