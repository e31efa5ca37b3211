"""`opserve put`."""

from pathlib import Path

import click

from opserve._cli.call import described, key_option, load_npy, url_option
from opserve_client import Client, OpserveError


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--if-version", type=int, help="Write only over this version; 0 means that the name must be new.")
@url_option
@key_option
def put(name: str, file: Path, if_version: int | None, url: str, api_key: str | None) -> None:
    """Upload a .npy file as a resident tensor."""
    tensor = load_npy(file)
    try:
        with Client(url, api_key=api_key, timeout=None) as client, click.progressbar(length=1000, label=name) as bar:
            handle = client.put(
                name,
                tensor,
                if_version=if_version,
                progress=lambda sent, total: bar.update(1000 * sent // total - bar.pos),
            )
    except OpserveError as error:
        raise click.ClickException(str(error)) from None
    click.echo(described(handle))
