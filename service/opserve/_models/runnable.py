"""What requests and pipelines need of a model that runs by itself: an ONNX file, a tokenizer or a Python function."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from opserve._models.configuration import Configuration
from opserve._models.declared_shapes import DeclaredShapes
from opserve._models.signature import Port, expected_outputs
from opserve._runtime.context import WorkContext
from opserve._runtime.statistics import Statistics
from opserve._storage.transaction import Transaction
from opserve_kernels._api import Array, Backend, TensorOrSpec, TensorSpec


class RunnableModel(ABC):
    platform: str
    backend: Backend
    inputs: Sequence[Port]
    optional_inputs: Sequence[Port]
    outputs: Sequence[Port]
    declared: DeclaredShapes
    statistics: Statistics
    configuration = Configuration()
    labels: Mapping[str, Sequence[bytes]] = {}
    warnings: Sequence[str] = ()
    metadata: Mapping[str, Any] = {}  # The route for its metadata shows these as parameters.
    takes_client: bool = False  # It calls the server from within its run, so no lock may be held for it.

    @property
    def fault(self) -> str | None:
        """Return why it cannot run for now, if it cannot."""
        return None

    @property
    def concurrency(self) -> tuple[int, int] | None:
        """Return its runs at once and the threads of each, if it has a queue of its own."""
        return None

    @abstractmethod
    async def infer(
        self,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        max_bytes: int,
        transaction: Transaction,
        context: WorkContext,
        keep_on_device: bool = False,
    ) -> dict[str, Array]:
        """Check a request, and run it in its turn. The inputs may lie on a device, and so may outputs that are kept."""

    def declared_outputs(self, inputs: Mapping[str, TensorOrSpec | None]) -> dict[str, TensorSpec]:
        """Return what the model declares of its outputs for checked inputs. Exporters often get that wrong."""
        return expected_outputs(self.inputs, self.outputs, inputs)

    def certain_outputs(self, inputs: Mapping[str, TensorOrSpec | None]) -> dict[str, TensorSpec]:
        """Return what is sure to be true of its outputs."""
        return self.declared_outputs(inputs)
