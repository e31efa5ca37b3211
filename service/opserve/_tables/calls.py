"""Parses a request for a verb, and checks what can be checked without the table."""

from collections.abc import Callable
from typing import Any

from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Request
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._tables.filters import references_in
from opserve._tables.verbs import Verb, with_flat_columns
from opserve._tensors.controls import resident_arguments, resident_name, split_controls
from opserve._tensors.writes import write_intent
from opserve_kernels._api import Array, Backend, InvalidArgumentError, UnsupportedError


def check_controls(backend: Backend | None, out: object) -> None:
    if backend and not backend.serves_tables:
        raise UnsupportedError(f"a table's verbs do not run on {backend.name}; use the native back end")
    if out is not None:
        raise InvalidArgumentError("a table's verb takes no out; in a pipeline, a later step can store its result")


class VerbCall:
    def __init__(self, stored_name: str, verb: Verb, request: Request, context: RequestContext) -> None:
        if request.raw is not None:
            raise InvalidArgumentError("a verb needs its tensors' datatypes and shapes; send a JSON header")
        controls, parameters = split_controls(request, context)
        check_controls(controls.backend, controls.out)
        self.backend = controls.backend
        request.assign_unnamed(verb.tensors)
        parameters = with_flat_columns(verb, parameters)
        refuse_unknown(verb.name, "argument", (name for name in parameters if name.startswith(("$", "@"))))
        self.references = resident_arguments(request, parameters, filter(verb.is_tensor, parameters))
        self._arguments = parameters | request.inputs
        for reference in references_in(self._arguments.get("filter")):
            if reference in request.inputs:  # A front has resolved it, and sent the tensor under this name.
                continue
            resident = resident_name(reference)
            name = reference[1:]
            if resident is not None:
                self.references[reference] = resident
            elif name in request.inputs:
                self._arguments[reference] = request.inputs[name]
                if not verb.is_tensor(name):
                    self._arguments.pop(name, None)
        verb.read_parameters(self._arguments, pending=["filter"])
        target = stored_name if verb.writes else None
        self.write = write_intent(
            target, controls, request, context, verb.name, parameters, updates_rows_only=True, is_table=True
        )

    def arguments(self, read: Callable[[str], Array]) -> dict[str, Any]:
        """Return all the arguments. `read` gives a resident tensor."""
        return self._arguments | {name: read(each) for name, each in self.references.items()}
