"""The server's behaviour, with no HTTP in it."""

from typing import Any

from opserve._core.controls import split_controls
from opserve._core.messages import Reply, Request
from opserve._core.metadata import describe_model, describe_op_as_model
from opserve._core.ops import op_arguments, run_on
from opserve._core.warmup import Warmup
from opserve._errors import NotFoundError
from opserve._models.repository import Repository
from opserve._models.signature import tensor_from_raw
from opserve._names import OP_MODEL_PREFIX
from opserve._settings import Settings
from opserve_kernels._catalogue import find
from opserve_kernels._catalogue.declaration import Form
from opserve_kernels._engine import prepare
from opserve_kernels._errors import show
from opserve_kernels._machine import set_thread_count


def _op_behind(model: str, version: str | None) -> Form | None:
    if not model.startswith(OP_MODEL_PREFIX):
        return None
    form = find(model.removeprefix(OP_MODEL_PREFIX))
    if version not in (None, "1"):
        raise NotFoundError(f"{model} has only version 1, not {show(version)}")
    return form


class Service:
    def __init__(self, settings: Settings) -> None:
        set_thread_count(settings.threads)
        self.settings = settings
        self.repository = Repository(settings.models, settings.model_name)
        self._warmup = Warmup(settings.backend)

    def start(self) -> None:
        self._warmup.start()

    def stop(self) -> None:
        self._warmup.stop()

    @property
    def ready(self) -> bool:
        return not self._warmup.failed

    def run_op(self, form: Form, request: Request) -> Reply:
        controls, parameters = split_controls(request.parameters)
        request.chosen_outputs(["out"])
        job = prepare(form, op_arguments(form.op, request, parameters), self.settings.max_memory_bytes)
        result, backend = run_on(job, controls.backend, self.settings.backend)
        return Reply(OP_MODEL_PREFIX + form.name, "1", {"out": result}, {"backend": backend})

    def check_served(self, name: str, version: str | None) -> None:
        if _op_behind(name, version) is None:
            self.repository.find(name, version)

    def infer(self, name: str, version: str | None, request: Request) -> Reply:
        if (form := _op_behind(name, version)) is not None:
            return self.run_op(form, request)
        number, model = self.repository.find(name, version)
        split_controls(request.parameters)
        request.name_the_unnamed([port.name for port in model.inputs])
        inputs = request.inputs if request.raw is None else tensor_from_raw(model.inputs, request.raw)
        wanted = request.chosen_outputs([port.name for port in model.outputs])
        outputs = model.run(inputs, wanted, self.settings.max_memory_bytes)
        return Reply(name, str(number), outputs, {"backend": model.backend})

    def model_metadata(self, name: str, version: str | None) -> dict[str, Any]:
        if (form := _op_behind(name, version)) is not None:
            return describe_op_as_model(form)
        _, model = self.repository.find(name, version)
        return describe_model(name, self.repository.versions(name), model.platform, model.inputs, model.outputs)
