"""The server's behaviour, with no HTTP in it."""

from typing import Any

from threadpoolctl import threadpool_limits

from opserve._core.inference import run_model
from opserve._core.messages import Reply, Request
from opserve._core.metadata import describe_model, describe_op_as_model
from opserve._core.ops import run_op
from opserve._core.repeats import Repeats
from opserve._core.warmup import Warmup
from opserve._errors import NotFoundError, StartupError
from opserve._models.repository import Repository
from opserve._names import OP_MODEL_PREFIX
from opserve._pipelines.execution import Pipelines
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.signature import linked, output_ports
from opserve._settings import Settings
from opserve._store.checkpoints import Checkpointer
from opserve._store.malloc import tune_malloc
from opserve._store.store import Store
from opserve_kernels._backends import backend_named, device_failure
from opserve_kernels._catalogue import find
from opserve_kernels._catalogue.declaration import OpVariant
from opserve_kernels._errors import UnsupportedError, show
from opserve_kernels._machine import set_thread_count, spinning_thread_count


def _op_behind(model: str, version: str | None) -> OpVariant | None:
    if not model.startswith(OP_MODEL_PREFIX):
        return None
    variant = find(model.removeprefix(OP_MODEL_PREFIX))
    if version not in (None, "1"):
        raise NotFoundError(f"{model} has only version 1, not {show(version)}")
    return variant


class Service:
    def __init__(self, settings: Settings) -> None:
        tune_malloc()
        set_thread_count(settings.threads)
        threadpool_limits(spinning_thread_count())  # NumPy's matmul would otherwise use every core of the host.
        try:
            backend_named(settings.backend)
        except UnsupportedError as error:
            raise StartupError(str(error)) from None
        self.settings = settings
        self.stopping = False
        self.store = Store(settings.max_memory_bytes, settings.data, settings.max_device_bytes)
        self.repository = Repository(settings, self.store)
        self.pipelines = Pipelines(self.store, self.repository.find, settings.backend)
        self._repeats = Repeats()
        self._warmup = Warmup(settings.backend)
        self._checkpointer = self.store.folder and Checkpointer(self.store, self.store.folder)

    def start(self) -> None:
        self._warmup.start()
        if self._checkpointer:
            self._checkpointer.start()

    def stop(self) -> None:
        self._warmup.stop()
        if self._checkpointer:
            self._checkpointer.stop()

    @property
    def live(self) -> bool:
        """Only a restart brings a failed GPU back."""
        return device_failure() is None

    @property
    def ready(self) -> bool:
        return self.live and self.repository.is_ready and not (self.stopping or self._warmup.failed)

    def run_op(self, variant: OpVariant, request: Request) -> Reply:
        return run_op(self.store, self.settings.backend, self._repeats, variant, request)

    def check_served(self, name: str, version: str | None) -> OpVariant | None:
        """Returns the op that answers to the name, if it is no model."""
        if (variant := _op_behind(name, version)) is None:
            self.repository.find(name, version)
        return variant

    def check_ready(self, name: str, version: str | None) -> None:
        if _op_behind(name, version) is None and (
            problem := self.repository.fault(name, self.repository.find(name, version)[0])
        ):
            raise NotFoundError(f"model {name!r} is not served: {problem}")

    def infer(self, name: str, version: str | None, request: Request) -> Reply:
        if (variant := _op_behind(name, version)) is not None:
            return self.run_op(variant, request)
        number, model = self.repository.find(name, version)
        if isinstance(model, SavedPipeline):
            return self.pipelines.run_saved(name, number, model, request)
        return run_model(self.store, name, number, model, request)

    def model_metadata(self, name: str, version: str | None) -> dict[str, Any]:
        if (variant := _op_behind(name, version)) is not None:
            return describe_op_as_model(variant)
        number, model = self.repository.find(name, version)
        outputs = (
            output_ports(linked(name, number, model, self.repository.find), model, self.store)
            if isinstance(model, SavedPipeline)
            else model.outputs
        )
        described = describe_model(name, self.repository.versions(name), model.platform, model.inputs, outputs)
        placement = None if isinstance(model, SavedPipeline) else model.placement
        return described | {"parameters": placement} if placement else described
