"""`opserve check`."""

from collections import Counter
from functools import partial

import click

from opserve._server.flags import BACKEND
from opserve_kernels._api import NAMES, NATIVE, OPS, DType, Op, OpError, backend_named, call, device_failure, find_op
from opserve_kernels._api.checks import SMALL_AND_VECTOR_SIZES, THREADED_BYTES, Verdict, cases, datatypes_of, judge


def _verdict(op: Op, dtype: DType, backend: str) -> Verdict:
    sizes = (*SMALL_AND_VECTOR_SIZES, THREADED_BYTES // dtype.itemsize)
    try:
        return judge(partial(call, op.name, backend=backend), cases(op, dtype, sizes, backend=backend_named(backend)))
    except Exception as error:
        return Verdict("wrong", f"{type(error).__name__}: {error}")


@click.command()
@click.argument("names", nargs=-1, metavar="[OP]...")
@click.option("--backend", default=NATIVE.name, type=BACKEND, show_default=True)
def check(names: tuple[str, ...], backend: str) -> None:
    """Test every op, or those named, on a back end of this machine against a plain reference.

    The first run on native compiles each loop, which takes minutes, and leaves them cached.
    """
    try:
        backend_named(backend)
        chosen = [find_op(name).op for name in names] or list(OPS.values())
    except OpError as error:
        raise click.ClickException(str(error)) from None
    totals: Counter[str] = Counter()
    for op in chosen:
        verdicts = {NAMES[dtype]: _verdict(op, dtype, backend) for dtype in datatypes_of(op)}
        failure = device_failure()
        if failure:
            raise click.ClickException(failure)
        totals.update(verdict.outcome for verdict in verdicts.values())
        passed = sum(verdict.outcome == "pass" for verdict in verdicts.values())
        unsupported = " ".join(name for name, verdict in verdicts.items() if verdict.outcome == "unsupported")
        click.echo(f"{op.name:<18} pass: {passed} datatypes" + (f"; unsupported: {unsupported}" if unsupported else ""))
        for name, verdict in verdicts.items():
            if verdict.outcome == "wrong":
                click.echo(f"  wrong on {name}: {verdict.detail}")
    click.echo(f"{backend}: {totals['pass']} pass, {totals['unsupported']} unsupported, {totals['wrong']} wrong")
    if totals["wrong"]:
        raise SystemExit(1)
