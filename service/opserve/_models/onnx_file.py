"""Opens a model's file as a session of ONNX Runtime. Once it is open, no change to a file can reach it."""

import shutil
import tempfile
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opserve._models import onnx_gathers, onnx_graph
from opserve._models.index_guards import IndexGuards
from opserve._models.onnx_weights import read_external_weights
from opserve_kernels._api.ort import Provider, open_session

_MAX_DOUBLED_BYTES = 1 << 28  # A second session holds the weights again.


class Opened(NamedTuple):
    session: Any
    any_rank: Container[str]  # For the values with these names, the session's shape [] means any rank.
    weight_bytes: int
    guards: IndexGuards = IndexGuards()
    skeleton: bytes | None = None  # This is the graph without its weights, if that was asked for.
    serial_session: Any = None  # This runs on one thread. ONNX Runtime fixes the threads for a session, not for a run.
    classes: Sequence[int | str] = ()


def is_ort_file(path: Path) -> bool:
    """Return whether a model is in ONNX Runtime's own format, which the onnx package cannot read."""
    return path.suffix.lower() == ".ort"


def why_indices_are_hidden(path: Path) -> str | None:
    """Return why a model's indices cannot all be checked, if they cannot."""
    if is_ort_file(path):
        return "an .ort file hides them"
    unchecked = onnx_gathers.add_index_guards(onnx_graph.read_graph(path)).unchecked
    if unchecked:
        return f"those of {unchecked[0]} lie within an If or a Loop"
    return None


def identity_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def private_copies(libraries: Sequence[Path]) -> Iterator[list[str]]:
    """Give copies of op libraries to load. One that is loaded is mapped, so overwriting it would kill the server."""
    with ExitStack() as stack:
        copies = []
        for library in libraries:
            if not library.is_file():
                raise ValueError(f"custom_op_libraries names {library.name!r}, which does not lie beside the model")
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="opserve-"))
            copies.append(str(shutil.copyfile(library, Path(folder, library.name))))
        yield copies


def open_model(
    path: Path,
    provider: Provider,
    threads: int,
    op_libraries: Sequence[str],
    *,
    needs_guards: bool,
    needs_skeleton: bool,
    wants_serial: bool,
) -> Opened:
    open_on = partial(open_session, provider=provider, op_libraries=op_libraries)
    if is_ort_file(path):
        session = open_on(str(path), threads)
        names = {node.name for node in (*session.get_inputs(), *session.get_outputs())}
        return Opened(session, names, path.stat().st_size)
    identity = identity_of(path)
    model = onnx_graph.read_graph(path)
    classes = onnx_graph.classes_of(model)
    has_zip_maps = onnx_graph.replace_zip_maps(model)
    has_locales = onnx_graph.replace_default_locales(model)
    any_rank = onnx_graph.names_of_unknown_rank(model)
    skeleton = onnx_graph.without_weights(model) if needs_skeleton else None
    guards = onnx_gathers.add_index_guards(model) if needs_guards else IndexGuards()
    weights = read_external_weights(model, path)
    is_changed = has_zip_maps or has_locales or guards.computed or weights
    source = model.SerializeToString() if is_changed else str(path)
    del model  # ONNX Runtime is about to make its own copy.
    session = open_on(source, threads, weight_files=weights)
    weight_bytes = path.stat().st_size + sum(map(len, weights.values()))
    serial_session = None
    if wants_serial and weight_bytes <= _MAX_DOUBLED_BYTES:
        serial_session = open_on(source, 1, weight_files=weights)
        if identity_of(path) != identity:
            raise ValueError("it changed while it was being read")
    return Opened(session, any_rank, weight_bytes, guards, skeleton, serial_session, classes)
