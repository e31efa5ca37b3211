"""`opserve ops`."""

import json
from collections.abc import Iterable

import click

from opserve._runtime.errors import StartupError
from opserve._server.flags import OPS_MEANING
from opserve._tensors.plug_ins import catalogue_with
from opserve_kernels._api import EVERY, FAMILIES, VARIANTS, OpError, OpVariant, find_op, names_of

ops_option = click.option("--ops", "modules", multiple=True, envvar="OPSERVE_OPS", metavar="MODULE", help=OPS_MEANING)


def _list(page: click.HelpFormatter, variants: Iterable[OpVariant]) -> None:
    plug_ins = [variant.op for variant in variants if variant.op.function is not None]
    for family, members in {**FAMILIES, "Plug-ins": plug_ins}.items():
        if members:
            with page.section(family):
                page.write_dl([(op.name, op.doc) for op in members])
    page.write_paragraph()
    page.write_text("`opserve ops NAME` gives an op's arguments, aliases and in-place forms.")


def _as_typed(value: object) -> str:
    return value.lower() if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _explain(page: click.HelpFormatter, variant: OpVariant) -> None:
    op = variant.op
    page.write_text(f"{variant.name}: {variant.doc}" + ("" if variant.name == op.name else f" {op.doc}"))
    others = [other.name for other in VARIANTS.values() if other.op is op and other != variant]
    if others:
        page.write_text(f"Other forms: {', '.join(others)}")
    if op.tensors:
        with page.section("Tensors"):
            page.write_dl(
                [
                    (each.name, "any datatype" if each.datatypes == EVERY else ", ".join(names_of(each.datatypes)))
                    for each in op.tensors
                ]
            )
    if op.parameters:
        with page.section("Parameters"):
            page.write_dl(
                [(each.name, f"{each.doc} [{each.kind.name}; {each.default_text}]") for each in op.parameters]
            )
    if not op.example:
        return
    with page.section("Example"):
        words = " ".join(f"{name}={_as_typed(value)!r}" for name, value in op.example.items())
        page.write(f"  opserve call {variant.name} {words}\n")


@click.command()
@click.argument("name", required=False)
@ops_option
def ops(name: str | None, modules: tuple[str, ...]) -> None:
    """List the ops, or explain one."""
    page = click.HelpFormatter(max_width=120)
    try:
        variants = catalogue_with(modules)
        if name is None:
            _list(page, variants.values())
        else:
            _explain(page, find_op(name, variants))
    except (OpError, StartupError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(page.getvalue().rstrip())
