"""Parses a request for a verb, and checks what can be checked without the table."""

from collections.abc import Callable
from typing import Any

from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Repeated, Request
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._storage.store import Store
from opserve._tables.filters import references_in
from opserve._tables.references import SIGILS, Reference, reference_in, unresolved_error
from opserve._tables.verbs import Verb, may_be_text, with_flat_columns
from opserve._tensors.controls import resident_arguments, split_controls
from opserve._tensors.writes import write_intent
from opserve_client._wire.table_values import COLUMN_PREFIX
from opserve_kernels._api import Array, Backend, InvalidArgumentError, UnsupportedError


def check_controls(backend: Backend | None, out: object) -> None:
    if backend and not backend.serves_tables:
        raise UnsupportedError(f"a table's verbs do not run on {backend.name}; use the native back end")
    if out is not None:
        raise InvalidArgumentError("a table's verb takes no out; in a pipeline, a later step can store its result")


def _verb_parameters(verb: Verb, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters with flat columns, and with a tensor's repeated field in a URL as a list."""
    # Any other parameter that is null counts as absent.
    nulls = [name for name, value in request.parameters.items() if value is None and name.startswith(COLUMN_PREFIX)]
    parameters = with_flat_columns(verb, parameters | dict.fromkeys(nulls))
    refuse_unknown(verb.name, "argument", (name for name in parameters if name.startswith(SIGILS)))
    return {
        name: value.parts if isinstance(value, Repeated) and verb.is_tensor(name) else value
        for name, value in parameters.items()
    }


class VerbCall:
    def __init__(self, store: Store, stored_name: str, verb: Verb, request: Request, context: RequestContext) -> None:
        if request.raw is not None:
            raise InvalidArgumentError("a verb needs its tensors' datatypes and shapes; send a JSON header")
        controls, parameters = split_controls(request, context)
        check_controls(controls.backend, controls.out)
        self.backend = controls.backend
        request.assign_unnamed(verb.tensors)
        parameters = _verb_parameters(verb, request, parameters)
        self.references = resident_arguments(request, parameters, ())
        self.guesses: dict[str, str] = {}
        self._store = store
        self._verb = verb
        self._inputs = request.inputs
        self._arguments = parameters | request.inputs
        for name in filter(verb.is_tensor, parameters):
            reference = reference_in(parameters[name])
            if reference and (reference.is_explicit or reference.target.startswith("@")):
                self._bind(name, reference._replace(is_explicit=reference.is_explicit or not may_be_text(name)))
        in_filter = references_in(self._arguments.get("filter"))
        for reference in in_filter:
            if reference.target not in request.inputs:  # A front sends what it has resolved under such a name.
                self._bind(reference.target, reference)
        for reference in in_filter:
            if reference.is_explicit:  # That input is not left unused if another condition takes its name as text.
                self.guesses.pop(reference.target, None)
        has_filter = self._arguments.get("filter") is not None
        verb.read_parameters(self._arguments, pending=["filter"] if has_filter else [])
        target = stored_name if verb.writes else None
        self.write = write_intent(
            target, controls, request, context, verb.name, parameters, updates_rows_only=not has_filter, is_table=True
        )

    def _bind(self, argument: str, reference: Reference) -> None:
        """Give an argument the tensor that a reference names. One that is not explicit may name none."""
        target, is_explicit = reference
        name = target[1:]
        if target.startswith("@"):
            if not (is_explicit or name in self._store.tensors or name in self._store.files):
                return
            self.references[argument] = name
        elif name in self._inputs:
            self._arguments[argument] = self._inputs[name]
            if self._verb.is_tensor(name) or name == "filter":  # The input has a use of its own.
                return
            self._arguments.pop(name, None)
        elif is_explicit:
            raise unresolved_error(target)
        else:
            return
        if not is_explicit:
            self.guesses[argument] = target

    def arguments(self, read: Callable[[str], Array]) -> dict[str, Any]:
        """Return all the arguments. `read` gives a resident tensor."""
        return self._arguments | {name: read(each) for name, each in self.references.items()}
