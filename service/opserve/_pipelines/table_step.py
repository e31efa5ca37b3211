"""The step that runs a verb of a keyed table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opserve._pipelines.steps import PlannedValue, Planning, RunState, Step
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import choose_outputs
from opserve._tables.references import Guesses
from opserve._tables.signatures import ports_of
from opserve._tables.tables import Invocation
from opserve._tables.verbs import KEYS_AS_TEXT, Verb
from opserve._tensors.backends import Waiting
from opserve_kernels._api import INT64, Backend, TensorSpec, on_host

VERSION = "version"  # This is the one result of a step that writes.


@dataclass(slots=True)
class TableStep(Step):
    """Its table's schema may change from run to run, so its `results` have only the columns that something reads."""

    table: str
    verb: Verb
    literals: dict[str, Any]
    guesses: Guesses
    backend: Backend | None

    @property
    def has_filter(self) -> bool:
        return "filter" in self.operands or self.literals.get("filter") is not None

    def plan(self, known: Mapping[str, PlannedValue], planning: Planning) -> Mapping[str, TensorSpec]:
        if self.verb.writes:
            return {VERSION: TensorSpec(INT64, ())}
        schema = planning.schemas.get(self.table)
        shaping = [known.get(name) for name in self.verb.needs]  # Its keys or its queries give the results' rank.
        if schema is None or any(each is None for each in shaping) or KEYS_AS_TEXT.name in self.operands:
            return {}
        rank = next((len(each.shape) for each in shaping if each is not None), 1)
        _, outputs = ports_of(self.verb, schema, rank, self.verb.read_parameters(self.literals, self.operands))
        return {
            port.name: TensorSpec(port.dtype, tuple(port.shown_shape)) for port in outputs if port.name in self.results
        }

    def invocation(self, values: Mapping[str, Any], state: RunState) -> Invocation:
        backends = state.tables.backends_for(self.verb, state.backends.naming(self.backend))
        # Keys are looked up, and filters are read, on the host. Only a search can take its queries where they lie.
        on_device = "queries" if (backends.named or backends.default).device else None
        arguments = dict(self.literals)
        for name, value in values.items():
            if value is not None:
                arguments[name] = value if name == on_device else on_host(value)
            elif name in self.literals:  # No resident tensor has the name that was guessed, so it stays a string.
                arguments[name] = self.guesses[name]
        return Invocation(self.table, self.verb, arguments, self.guesses, backends)

    def run(self, values: Mapping[str, Any], state: RunState) -> Waiting:
        invocation = self.invocation(values, state)

        async def results(context: RequestContext) -> Mapping[str, Any]:
            outputs = await state.tables.read(invocation, state.available_bytes, context)
            return {name: outputs[name] for name in choose_outputs(list(self.results), list(outputs))}

        return results
