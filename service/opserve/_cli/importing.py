"""`opserve import`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from opserve._repository.importer.choices import POOLINGS, PRECISIONS, TASKS, Choices
from opserve._repository.importer.source import CannotImportError, find_source
from opserve_kernels._api import OpError

_ROUTES = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}


def _read_prompts(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    prompts = {}
    for each in given:
        name, equals, text = each.partition("=")
        if not (name and equals) or name in prompts:
            raise click.BadParameter(f"give each name once, as in --prompt 'query=query: ', not {each!r}")
        prompts[name] = text
    return prompts


@click.command("import")
@click.argument("source")
@click.option(
    "--models",
    required=True,
    envvar="OPSERVE_MODELS",
    show_envvar=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The models folder to write to.",
)
@click.option("--name", help="The name to serve it under. By default it is the last part of SOURCE.")
@click.option("--file", help="The ONNX file within SOURCE, if it has several.")
@click.option("--task", type=click.Choice(TASKS, case_sensitive=False), help="What it does, if its files do not say.")
@click.option("--pooling", type=click.Choice(POOLINGS, case_sensitive=False), help="How tokens make an embedding.")
@click.option("--max-length", type=click.IntRange(1), help="Text is cut off after this many tokens.")
@click.option("--normalize/--no-normalize", default=None, help="Whether embeddings get unit length.")
@click.option("--prompt", "prompts", multiple=True, metavar="NAME=TEXT", callback=_read_prompts, help="Adds a prompt.")
@click.option("--precision", type=click.Choice(PRECISIONS, case_sensitive=False), help="fp16 is for a GPU.")
def import_model(source: str, models: Path, name: str | None, **choices: Any) -> None:
    """Make a model of text or images ready to serve. SOURCE is a Hugging Face id, or a folder."""
    from opserve._repository.importer.importer import check_name_is_free, import_into  # These are slow to import.
    from opserve._server.offline import answering

    name = name or Path(os.path.abspath(source)).name  # noqa: PTH100  Links keep their names.
    models = models.expanduser()
    try:
        check_name_is_free(models, name)
        say = partial(click.echo, err=True)
        task = import_into(models, name, find_source(source), Choices(**choices), answering, say)
    except (CannotImportError, OpError, OSError) as error:
        raise click.ClickException(f"cannot import {source}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise click.ClickException(f"the model's files are not as Hugging Face writes them: {error}") from None
    route = _ROUTES.get(task, f"/v2/models/{name}/infer")
    click.echo(f"`opserve serve --models {models}` serves {name!r} at {route}")
