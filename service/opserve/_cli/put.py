"""`opserve put`."""

from pathlib import Path

import click

from opserve._cli.call import described, key_option, load_npy, url_option
from opserve._cli.files import CSV, JSON_LINES, PARQUET, SAFETENSORS, SafetensorsFile, progress_bar, table_option
from opserve._cli.table_files.loading import EMBEDDING, Options, load_table
from opserve._cli.table_files.rows import read_choice
from opserve._storage.formats.table_schema import KEY
from opserve_client import Client, OpserveError
from opserve_kernels._api import Array, OpError


def _load_tensor(name: str, file: Path, key: str | None) -> Array:
    if file.is_dir() or file.suffix.lower() in (*PARQUET, *CSV, *JSON_LINES):
        raise click.UsageError(f"{file.name} holds a table; add --table")
    if file.suffix.lower() != SAFETENSORS:
        return load_npy(file)
    source = SafetensorsFile(file)
    if not key:
        key = next(iter(source.specs)) if len(source.specs) == 1 else name
    if key not in source.specs:
        raise ValueError(
            f"it has no tensor {key!r}; choose among {', '.join(source.specs)[:500]} with --key, or add --table"
        )
    return source.tensor(key)


def _pair(text: str, option: str, form: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and value):
        raise click.UsageError(f"{option} takes {form}, not {text!r}")
    return name, value


def _names(given: tuple[str, ...]) -> list[str]:
    return [name.strip() for names in given for name in names.split(",")]


def _table_options(
    key: str, columns: tuple[str, ...], only: tuple[str, ...], skip: tuple[str, ...], embed: tuple[str, ...]
) -> Options:
    pairs = [_pair(each, "--column", "NAME=TYPE") for each in columns]
    if len(dict(pairs)) < len(pairs) or len(embed) > 1:
        raise click.UsageError("give --embed once, and --column once for each column")
    try:
        choices = {name: read_choice(text) for name, text in pairs}
    except ValueError as error:
        raise click.UsageError(f"--column: {error}") from None
    embedded = _pair(embed[0], "--embed", "COLUMN=MODEL") if embed else None
    return Options(key, choices, _names(only), _names(skip), embedded)


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@table_option
@click.option("--key", help=f"The file's column of keys ({KEY} by default), or the one of its tensors to upload.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME=TYPE",
    help="Give a column a type, as in vector=FP16, stars=INT32:nullable or seen=TIMESTAMP:day-first.",
)
@click.option("--only", multiple=True, metavar="NAMES", help="Load only these columns, and the keys.")
@click.option("--skip", multiple=True, metavar="NAMES", help="Leave these columns out.")
@click.option("--embed", multiple=True, metavar="COLUMN=MODEL", help=f"Fill the column {EMBEDDING} from that text.")
@click.option(
    "--if-version", type=int, help="Write a tensor only over this version; 0 means that the name must be new."
)
@url_option
@key_option
def put(
    name: str,
    file: Path,
    is_table: bool,
    key: str | None,
    columns: tuple[str, ...],
    only: tuple[str, ...],
    skip: tuple[str, ...],
    embed: tuple[str, ...],
    if_version: int | None,
    url: str,
    api_key: str | None,
) -> None:
    """Upload a resident tensor (.npy, .safetensors), or upsert a table's rows (.parquet, .csv, .jsonl, .safetensors).

    A table that does not exist is made, with the file's columns.
    """
    if is_table and if_version is not None:
        raise click.UsageError("a table goes in many writes, so it takes no --if-version")
    if not is_table and (columns or only or skip or embed):
        raise click.UsageError("--column, --only, --skip and --embed are for a table; add --table")
    try:
        with Client(url, api_key=api_key, timeout=None) as client:
            if is_table:
                load_table(client, name, file, _table_options(key or KEY, columns, only, skip, embed))
                return
            tensor = _load_tensor(name, file, key)
            with progress_bar(name) as progress:
                handle = client.put(name, tensor, if_version=if_version, progress=progress)
    except OpserveError as error:
        raise click.ClickException(str(error)) from None
    except UnicodeDecodeError as error:
        raise click.ClickException(f"cannot load {file}: it is not UTF-8 ({error.reason}); save it as that") from None
    except (OSError, ValueError, OpError) as error:
        raise click.ClickException(f"cannot load {file}: {error}") from None
    click.echo(described(handle))
