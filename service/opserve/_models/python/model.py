"""A model.py that is loaded, and the running of requests on it."""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from opserve._models.batch_axes import find_batch_axes
from opserve._models.batching import BatchRules
from opserve._models.configuration import Configuration
from opserve._models.declared_shapes import DeclaredShapes
from opserve._models.python.declaration import DECLARATION, Declaration, checked_outputs
from opserve._models.python.package import Package
from opserve._models.python.queue import PythonJob, PythonQueue
from opserve._models.python.threads import Watched
from opserve._models.run_cost import RunCost
from opserve._models.runnable import RunnableModel
from opserve._models.signature import check_inputs
from opserve._runtime.context import WorkContext
from opserve._runtime.errors import OverloadedError
from opserve._runtime.user_code import CodeError, error_for_caller, import_failure, read_only
from opserve._storage.transaction import Transaction
from opserve_kernels._api import (
    NATIVE,
    WAITS,
    Array,
    Caller,
    UnsupportedError,
    device_of,
    on_host,
    this_thread,
)

REWRITING = 'a TritonPythonModel is not served; see "Coming from Triton" in docs/python.md for how to rewrite it'
_QUEUE_SHARE = 4  # One model may fill only a quarter of --max-queued, since its function may never return.


def _import_in_time(package: Package, folder: Path, seconds: float) -> Any:
    watched = Watched(folder)
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(watched.run(package.import_model))
        except BaseException as error:
            outcome.set_exception(ValueError(import_failure(error, folder)))

    threading.Thread(target=work, name="opserve-code", daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        line = watched.line()
        watched.interrupt()
        raise ValueError(f"its import did not end within max_seconds ({seconds:g}), and was at {line}") from None


def _declaration_in(module: Any) -> Declaration:
    marked = [inspect.getattr_static(each, DECLARATION, None) for each in vars(module).values()]
    found = list({id(each): each for each in marked if isinstance(each, Declaration)}.values())
    if len(found) != 1:
        raise ValueError(f"it must have one function with @opserve.model, but has {len(found)}")
    return found[0]


class PythonModel(RunnableModel):
    platform = "opserve_python"
    backend = NATIVE

    def __init__(self, name: str, path: Path, configuration: Configuration) -> None:
        settings = configuration.settings
        for member in sorted(settings.model_fields_set & {"threads", "custom_op_libraries"}):
            raise ValueError(f"{member} is a setting of ONNX models only")
        self.name = name
        self.configuration = configuration
        self.labels = configuration.read_labels()
        self._folder = path.parent
        package = Package(self._folder)
        weakref.finalize(self, package.close)
        if package.mentions(b"class TritonPythonModel"):
            raise ValueError(REWRITING)
        self._declaration = _declaration_in(_import_in_time(package, self._folder, settings.max_seconds))
        _, self._ports, outputs, self.takes_client = self._declaration
        self.inputs = [port for port in self._ports if not port.optional]
        self.optional_inputs = [port for port in self._ports if port.optional]
        self.declared = DeclaredShapes(configuration, self._ports, outputs)
        offered = {port.name for port in self.declared.outputs}
        self.outputs = [port for port in outputs if port.name in offered]
        warnings = [*configuration.warnings]
        rules = self._merging_rules(warnings)
        self.warnings = warnings
        concurrency = settings.max_concurrency or 1
        self.queue: PythonQueue = PythonQueue(
            concurrency, rules, settings.max_delay_ms / 1000, settings.max_seconds, self._folder
        )
        weakref.finalize(self, self.queue.own_threads.close)
        self.statistics = self.queue.statistics
        self._waits_for: Counter[PythonModel] = Counter()  # Its calls under way have called these through `client`.

    def _merging_rules(self, warnings: list[str]) -> BatchRules | None:
        """No graph shows that the function keeps rows apart, so `max_batch_size` is its owner's word."""
        settings = self.configuration.settings
        outputs = self._declaration.outputs
        axes = find_batch_axes(self._ports, outputs, None, all_have_batch_axis=True)
        rules = BatchRules(settings, self._ports, outputs, axes, RunCost.of(0, on_gpu=False))
        if not settings.merges:
            return None
        obstacle = "it takes client, which has one caller's rights" if self.takes_client else axes.obstacle
        if obstacle:
            warnings.append(f"max_batch_size is set, but no requests are merged, since {obstacle}")
            return None
        return rules

    @property
    def fault(self) -> str | None:
        return self.queue.fault

    def _is_waiting_for(self, other: "PythonModel") -> bool:
        return self is other or any(each._is_waiting_for(other) for each in self._waits_for)

    @contextmanager
    def _waiting_for(self, other: "PythonModel") -> Iterator[None]:
        """Refuse a cycle, also one that several requests make up between them, since it could wait for ever."""
        if other._is_waiting_for(self):
            raise UnsupportedError(f"the model {self.name!r} calls {other.name!r}, which makes a cycle of calls")
        self._waits_for[other] += 1
        try:
            yield
        finally:
            self._waits_for -= Counter([other])

    async def infer(
        self,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        max_bytes: int,
        transaction: Transaction,
        context: WorkContext,
        keep_on_device: bool = False,
    ) -> dict[str, Array]:
        inputs, goes_by_config = self.declared.to_model(inputs)
        check_inputs(self._ports, inputs)
        if self.fault:
            raise OverloadedError(self.fault)
        if len(self.queue.waiting) > context.scheduler.max_queued // _QUEUE_SHARE:
            raise OverloadedError(f"{len(self.queue.waiting)} requests wait for this model already; see --max-queued")
        if any(map(device_of, inputs.values())):
            inputs = await context.run(lambda: {name: on_host(each) for name, each in inputs.items()}, WAITS)
        job = PythonJob(self, inputs, wanted, 0, transaction, context, False)
        calling = context.calling_model
        with ExitStack() as stack:
            if isinstance(calling, PythonModel):
                stack.enter_context(calling._waiting_for(self))
            if self.takes_client:
                assert context.open_client is not None
                job.client = stack.enter_context(context.open_client(context, self))
            outputs = await context.run_job(self.queue, job)
        return self.declared.from_model(outputs) if goes_by_config else outputs

    def call(self, inputs: Mapping[str, Array], client: Any, watched: Watched) -> dict[str, Array]:
        function, _, outputs, takes_client = self._declaration
        arguments: dict[str, Any] = {name: read_only(tensor) for name, tensor in inputs.items()}
        if takes_client:
            arguments["client"] = client
        previous = this_thread.caller
        this_thread.caller = Caller()  # What the function does with opserve_kernels is its own affair.
        try:
            returned = watched.run(partial(function, **arguments))
        except BaseException as error:
            raise error_for_caller(f"the model {self.name!r}", error, self._folder) from error
        finally:
            this_thread.caller = previous
        try:
            return checked_outputs(returned, outputs)
        except ValueError as error:
            code = inspect.unwrap(function).__code__
            where = f"{Path(code.co_filename).name}, line {code.co_firstlineno}"
            raise CodeError(f"the model {self.name!r}, which is declared at {where}, returned {error}") from None
