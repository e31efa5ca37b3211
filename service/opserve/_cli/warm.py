"""`opserve warm`."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np

from opserve._runtime.scheduler import Scheduler
from opserve._server.flags import isolated_settings
from opserve_kernels._api import (
    DATATYPES,
    FP32,
    INT64,
    NAMES,
    OPS,
    Caller,
    DType,
    Op,
    OpError,
    call,
    find_op,
    this_thread,
)
from opserve_kernels._api.checks import SMALL_AND_VECTOR_SIZES, THREADED_BYTES, cases
from opserve_kernels._api.compiling import (
    PORTABLE_FOLDER,
    CompilerProcess,
    Specialisation,
    cache_folders,
    portable_cpus,
    portable_cpus_for,
    this_cpu,
)
from opserve_kernels._api.tables import KeyIndex

# Which loop runs depends on the shape too, and random cases are rarely as large or as regular as real tensors.
_USUAL_SHAPES = ((4, 4), (1024, 1024), (8192, 1024), (2, 1 << 22), (1 << 16, 2), (1 << 16, 3), (1 << 16, 4))
_THREADS = 2  # That reaches the loops which share work among threads, whatever this machine has.
_USUAL_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128, 384)


def _typical_calls(op: Op, dtype: DType) -> Iterator[dict[str, Any]]:
    for case in cases(op, dtype, (*SMALL_AND_VECTOR_SIZES, THREADED_BYTES // dtype.itemsize)):
        yield case.arguments
    axis_name = next((each for each in ("dims", "axis") if each in op.example), None)
    if op.tensor_names == ("x",) and axis_name:
        for shape, axis in itertools.product(_USUAL_SHAPES, (0, 1, None)):
            yield {**op.example, "x": np.ones(shape, dtype), axis_name: axis}
    elif op.name == "top_k":
        yield from ({"x": np.ones(shape, dtype), "k": 2} for shape in _USUAL_SHAPES)
    elif op.name == "embedding_bag":
        for width, mode in itertools.product(_USUAL_WIDTHS, ("sum", "mean")):
            yield {"x": np.ones((4, width), dtype), "indices": np.zeros((1 << 12, 16), np.int64), "mode": mode}
    elif op.name == "nearest":
        yield from ({"x": np.ones((1 << 13, 16), dtype), "queries": np.ones((count, 16))} for count in (1, 32))
    elif op.name == "gather":
        for width, index_type in itertools.product(_USUAL_WIDTHS, (np.int32, np.int64)):
            yield {"x": np.ones((4, width), dtype), "indices": np.zeros(1 << 16, index_type)}
    elif not any(tensor.is_index for tensor in op.tensors):  # Random cases may mix datatypes where callers would not.
        types = {tensor.name: bool if tensor.name == "condition" else dtype for tensor in op.tensors}
        yield {**op.example, **{name: np.ones((128, 128), each) for name, each in types.items()}}


def _warm_folder(models: Path) -> None:
    """Load a folder as a server does, and run the same rehearsals."""
    from opserve._server.endpoints import Endpoints  # The other commands start faster without these.
    from opserve._storage.store import Store
    from opserve._tables.local import LocalTables

    settings = isolated_settings({"models": models})
    scheduler = Scheduler(_THREADS, 0, this_thread.caller.compiler)
    endpoints = Endpoints(settings, LocalTables(Store(settings, scheduler)), scheduler)
    endpoints.repository.load_all()
    endpoints.warm_new_pipelines()
    for name, version, _ in endpoints.repository.runnable_pipelines():
        click.echo(f"{name}, version {version}")


@click.command()
@click.argument("names", nargs=-1, metavar="[OP]...")
@click.option(
    "--datatype",
    "datatypes",
    multiple=True,
    default=[NAMES[FP32], NAMES[INT64]],
    type=click.Choice(list(DATATYPES), case_sensitive=False),
    show_default=True,
    help="A datatype to compile for. It may be repeated.",
)
@click.option(
    "--models", type=click.Path(exists=True, path_type=Path), help="Compile what this folder's pipelines need."
)
@click.option("--portable", is_flag=True, help="Compile for x86-64-v3 and v4 into the package, as an image needs.")
def warm(names: tuple[str, ...], datatypes: tuple[str, ...], models: Path | None, portable: bool) -> None:
    """Compile the usual loops of every op, or of those named, so that no first request waits for them."""
    try:
        chosen = [find_op(name).op for name in names] if names or models else list(OPS.values())
    except OpError as error:
        raise click.ClickException(str(error)) from None
    compilers = {cpu: CompilerProcess(cpu, PORTABLE_FOLDER) for cpu in portable_cpus() if portable}
    # Ops must run to show which loops they need, so one of the targets must be a CPU like this one.
    usable = next((cpu for cpu in portable_cpus_for(this_cpu()) if portable), this_cpu())
    if usable not in compilers:
        compilers[usable] = CompilerProcess()
    pending: list[Future[bytes | None]] = []

    def compile_for_all(wanted: Specialisation) -> Future[bytes | None]:
        futures = {cpu: compiler.submit(wanted) for cpu, compiler in compilers.items()}
        pending.extend(futures.values())
        return futures[usable]

    this_thread.caller = Caller(_THREADS, compile_for_all)
    for op in chosen:
        click.echo(op.name)
        call(op.name, **op.example_in_fp32())  # Every server runs this when it starts.
        for dtype in op.datatypes.intersection(DATATYPES[name] for name in datatypes):
            for arguments in _typical_calls(op, dtype):
                with suppress(OpError):  # Some cases are meant to be refused.
                    call(op.name, **arguments)
    if models:
        _warm_folder(models)
    elif not names:
        index = KeyIndex()
        index.make_room(1, np.arange(0))
        index.find(np.arange(1 << 12))
    if not all(future.result() for future in pending):
        raise click.ClickException("the process that compiles could not be started, or failed")
    if any(compiler.unsaved for compiler in compilers.values()):
        folders = " or ".join(map(str, [PORTABLE_FOLDER] if portable else cache_folders()))
        raise click.ClickException(f"{folders} cannot be written, so nothing was kept")
    click.echo(f"{len(pending) // len(compilers)} loops are ready for {' and '.join(cpu.name for cpu in compilers)}")
