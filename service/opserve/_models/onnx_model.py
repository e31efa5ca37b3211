"""An ONNX model that is loaded into ONNX Runtime, and the running of requests on it."""

import ctypes
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from opserve._models import onnx_graph
from opserve._models.batch_axes import BatchAxes, find_batch_axes
from opserve._models.batching import BatchRules, NotBatchedError
from opserve._models.configuration import Configuration
from opserve._models.declared_shapes import DeclaredShapes
from opserve._models.onnx_file import identity_of, is_ort_file, open_model, private_copies, why_indices_are_hidden
from opserve._models.queue import ModelJob, ModelQueue
from opserve._models.quick_runs import QuickRuns, has_fixed_work
from opserve._models.run_cost import RunCost
from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._models.splitting import Split, splitting_cost
from opserve._models.warmup_samples import inputs_of
from opserve._runtime.context import WorkContext
from opserve._storage.transaction import Transaction
from opserve_client._wire.tensors import BYTES, DATATYPES, NAMES, canonical
from opserve_kernels._api import (
    BF16,
    FP32,
    FP64,
    ORT_CPU,
    ORT_CUDA,
    UNKNOWN,
    WAITS,
    Array,
    Device,
    DType,
    InvalidArgumentError,
    OpError,
    Shape,
    TensorOrSpec,
    TensorSpec,
    UnsupportedError,
    check_fits,
    device_of,
    on_host,
    spinning_thread_count,
    unmapped,
    usable_cores,
)
from opserve_kernels._api.ort import (
    attempt_on_cpu,
    cpu_with_shared_arena,
    model_provider,
    nodes_elsewhere,
    onnxruntime,
)

_SPELLINGS = {FP32: "float", FP64: "double", BYTES: "string"}
_DTYPES = {f"tensor({_SPELLINGS.get(dtype, dtype.name)})": dtype for dtype in DATATYPES.values()}
_ONNX_BFLOAT16 = 16
_INDEX_TYPES = {DATATYPES[name] for name in ("BOOL", "INT32", "INT64")}  # These may decide where a node reads.


def _dtype_of(node: Any) -> DType | None:
    """Return a value's type, if it is a tensor. An optional input that holds one is given like any other."""
    if _is_optional(node):
        return _DTYPES.get(node.type.removeprefix("optional(").removesuffix(")"))
    return _DTYPES.get(node.type)


def _is_optional(node: Any) -> bool:
    return bool(node.type.startswith("optional("))


def _ports(nodes: Iterable[Any], any_rank: Container[str], optional: bool = False) -> list[Port]:
    ports = []
    for node in nodes:
        dtype = _dtype_of(node)
        if dtype is not None:
            shape = None if node.name in any_rank and not node.shape else tuple(node.shape)
            ports.append(Port(node.name, dtype, shape, optional))
    return ports


def _not_tensors(nodes: Iterable[Any]) -> str:
    return ", ".join(f"{node.name!r} is {node.type}" for node in nodes if node.type not in _DTYPES)


def _feed(name: str, tensor: Array) -> Any:
    if tensor.dtype == BF16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.view(np.uint16), _ONNX_BFLOAT16)
    if tensor.dtype in _INDEX_TYPES:
        return unmapped(tensor)
    if tensor.dtype != BYTES:
        return tensor
    try:  # Given bytes, ONNX Runtime would take the text of their repr.
        return np.fromiter((item.decode() for item in tensor.flat), BYTES, tensor.size).reshape(tensor.shape)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"input {name!r} must hold UTF-8 text: {error}") from None


def _fetched(value: Any) -> Any:
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy()
    result = np.empty(value.shape(), BF16)
    ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
    return result


def _on_device_if_it_fits(tensor: Array, device: Device, transaction: Transaction | None) -> Array:
    """Leave a resident tensor that is too large on the host, since a model has no other back end to go to."""
    try:
        return transaction.on_device(tensor, device) if transaction else tensor
    except UnsupportedError:
        return tensor


class OnnxModel(RunnableModel):
    platform = "onnxruntime_onnx"

    def __init__(self, path: Path, device: Device | None, configuration: Configuration) -> None:
        """With a `device`, the model runs on CUDA, and takes and gives that device's tensors."""
        if "max_seconds" in configuration.settings.model_fields_set:
            raise ValueError("max_seconds is a setting of Python models only")
        hidden_indices = why_indices_are_hidden(path) if device else None
        self._device = None if hidden_indices else device
        self.backend = ORT_CPU if self._device is None else ORT_CUDA
        self.configuration = configuration
        self.labels = configuration.read_labels()
        self._path = path
        self._identity = identity_of(path)
        cores = spinning_thread_count()
        threads = min(configuration.settings.threads or cores, usable_cores())

        any_rank, skeleton = self._open_session(threads)
        warnings = self._read_ports(any_rank)
        self.declared = DeclaredShapes(configuration, [*self.inputs, *self.optional_inputs], self.outputs)
        axes, rules = self._plan_batching(skeleton)
        self._splitting_rules = rules if axes.outputs else None
        offered = {port.name for port in self.declared.outputs}
        self.outputs = [port for port in self.outputs if port.name in offered]

        warnings += configuration.warnings
        warnings += self._warm_up()
        if hidden_indices:
            warnings.append(f"it runs on the CPU, since CUDA checks no indices, and {hidden_indices}")
        merges = configuration.settings.merges
        if merges:
            obstacle = axes.obstacle or self._quantisation_obstacle()
            if obstacle:
                warnings.append(f"max_batch_size is set, but no requests are merged, since {obstacle}")
                merges = False
        self.warnings = warnings
        self.queue = self._make_queue(rules if merges else None, threads, cores)
        self.statistics = self.queue.statistics

    def _open_session(self, threads: int) -> tuple[Container[str], bytes | None]:
        """Open the file. Return the names of the values of any rank, and the graph without weights if it may merge."""
        on_cuda = self._device is not None
        provider = model_provider() if on_cuda else cpu_with_shared_arena()
        self._attempt = self._device.attempt if self._device else attempt_on_cpu
        settings = self.configuration.settings
        # Rows of mixed lengths make many short runs, and several threads share a short run badly.
        has_short_runs = settings.merges and bool(settings.pad) and not on_cuda
        wants_serial = has_short_runs and threads > 1 and not (settings.threads or settings.max_concurrency)
        needs = {"needs_guards": on_cuda, "needs_skeleton": settings.merges, "wants_serial": wants_serial}
        with private_copies([self._path.parent / name for name in settings.custom_op_libraries]) as libraries:
            opening = partial(open_model, self._path, provider, threads, libraries, **needs)
            opened = self._attempt(opening, InvalidArgumentError, "it does not open")
        metadata: dict[str, Any] = {"classes": opened.classes} if opened.classes else {}
        self._session = opened.session
        self._serial_session = opened.serial_session
        self._guards = opened.guards
        self._run_cost = RunCost.of(opened.weight_bytes, on_cuda)
        if on_cuda:
            elsewhere, nodes = nodes_elsewhere(self._session, provider)
            metadata |= {"backend": self.backend.name, "nodes": nodes, "cpu_nodes": len(elsewhere)}
        self.metadata = metadata
        return opened.any_rank, opened.skeleton

    def _read_ports(self, any_rank: Container[str]) -> list[str]:
        """Read the inputs and outputs from the session. Return a warning if some outputs cannot be served."""
        session = self._session
        required = [node for node in session.get_inputs() if not _is_optional(node)]
        optional = [*filter(_is_optional, session.get_inputs()), *session.get_overridable_initializers()]
        self.inputs = _ports(required, any_rank)
        self.optional_inputs = _ports(optional, any_rank, optional=True)
        given = [node for node in session.get_outputs() if node.name not in self._guards.outputs]
        self.outputs = _ports([node for node in given if not _is_optional(node)], any_rank)
        left_out = _not_tensors(session.get_outputs())
        unusable = _not_tensors(required)
        if not unusable and not self.outputs:
            unusable = left_out
        if unusable:
            raise ValueError(f"only tensors of the protocol's datatypes are served, but {unusable}")
        self._gives_bf16 = any(port.dtype == BF16 for port in self.outputs)
        if self._gives_bf16 and any(port.dtype == BYTES for port in self.inputs):
            raise ValueError(f"ONNX Runtime cannot take {NAMES[BYTES]} and give BF16 in one call")
        if left_out:
            return [f"outputs that are not tensors of the protocol's datatypes are left out: {left_out}"]
        return []

    def _plan_batching(self, skeleton: bytes | None) -> tuple[BatchAxes, BatchRules]:
        """Find the tensors that have a batch axis, and check the batching settings against the model."""
        settings = self.configuration.settings
        ports = [*self.inputs, *self.optional_inputs]
        axes = BatchAxes()
        if settings.merges:
            axes = find_batch_axes(ports, self.outputs, skeleton, bool(self.configuration.batch_axes))
        return axes, BatchRules(settings, ports, self.outputs, axes, self._run_cost)

    def _make_queue(self, merging_rules: BatchRules | None, threads: int, cores: int) -> ModelQueue:
        settings = self.configuration.settings
        # Two runs at once would halve the batches, so a model that merges gets no more than its threads leave room for.
        default_concurrency = cores if merging_rules is None else max(cores // threads, 1)
        concurrency = settings.max_concurrency or default_concurrency
        queue = ModelQueue(concurrency, threads, merging_rules, settings.max_delay_ms / 1000)
        if merging_rules is None:
            self._serial_session = None
        elif self._serial_session is not None:
            queue.allow_serial_runs()
        needs_queue = merging_rules is not None or settings.max_concurrency or self._device
        if not (needs_queue or is_ort_file(self._path)) and has_fixed_work(self._nodes()):
            queue.quick_runs = QuickRuns()
        return queue

    def _nodes(self) -> list[Any]:
        return [node for part in self._session.get_provider_graph_assignment_info() for node in part.get_nodes()]

    @property
    def concurrency(self) -> tuple[int, int]:
        return self.queue.max_running, self.queue.threads

    def _warm_up(self) -> Iterator[str]:
        """Run the config's samples, and yield a warning for each that fails."""
        if not self.configuration.triton:
            return
        for sample in self.configuration.triton.model_warmup:
            try:
                inputs, _ = self.declared.to_model(inputs_of(sample, self.configuration))
                check_inputs([*self.inputs, *self.optional_inputs], inputs)
                for _run in range(sample.count or 1):
                    self.run(inputs, [port.name for port in self.outputs], None, None)
            except (OpError, OSError, LookupError, ValueError) as error:
                yield f"config.pbtxt's model_warmup {sample.name!r} failed: {error}"

    def _quantisation_obstacle(self) -> str | None:
        """Return why requests may not be merged, if the model quantises dynamically.

        One request may still be split, since only its own rows then decide the scale.
        """
        if any(node.op_type.startswith("DynamicQuantize") for node in self._nodes()):
            return "DynamicQuantizeLinear scales by the whole batch"
        return None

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
        check_inputs([*self.inputs, *self.optional_inputs], inputs)
        output_bytes = await self._expected_bytes(inputs, wanted, max_bytes, context)
        if self._stays_on_device(inputs, wanted):
            output_bytes = 0
        outputs = await self._run_in_parts(inputs, wanted, transaction, context, keep_on_device)
        if outputs is None:
            job = ModelJob(self, inputs, wanted, output_bytes, transaction, context, keep_on_device)
            outputs = await context.run_job(self.queue, job)
        return self.declared.from_model(outputs) if goes_by_config else outputs

    async def _run_in_parts(
        self,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        transaction: Transaction,
        context: WorkContext,
        keep_on_device: bool,
    ) -> dict[str, Array] | None:
        """Return the outputs, or None if the request is to run whole. Other requests may run between its parts."""
        if self._splitting_rules is None:
            return None
        rules = self._splitting_rules
        split = await context.run(partial(Split, rules, inputs, wanted), splitting_cost(rules, inputs))
        if not split.parts:
            return None
        results = []
        for wave in split.waves(self.queue.wave_positions):
            jobs = []
            for part in wave:
                own = await context.run(partial(split.inputs_of, part), split.cutting_cost(part))
                jobs.append(ModelJob(self, own, wanted, 0, transaction, context, keep_on_device, may_wait=False))
            results += await context.run_jobs(self.queue, jobs)
        try:
            return await context.run(partial(split.join, results), split.joining_cost(results))
        except NotBatchedError:
            return None

    def _stays_on_device(self, inputs: Mapping[str, Array], wanted: Sequence[str]) -> bool:
        if self._device is None:
            return False
        tensors: list[Port | Array] = [*inputs.values(), *(port for port in self.outputs if port.name in wanted)]
        return all(each.dtype != BYTES for each in tensors)  # Text cannot be bound to a device.

    def run(
        self,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        transaction: Transaction | None,
        options: Any,
        is_serial: bool = False,
    ) -> dict[str, Array]:
        if self._device:  # A value from the other GPU back end goes by way of the host.
            inputs = {name: x if device_of(x) is self._device else on_host(x) for name, x in inputs.items()}
        self._guards.check_inputs(inputs)
        if self._device and self._stays_on_device(inputs, wanted):
            dtypes = {port.name: port.dtype for port in self.outputs}
            fetched = {name: dtypes[name] for name in wanted} | self._guards.outputs
            placed = {name: _on_device_if_it_fits(each, self._device, transaction) for name, each in inputs.items()}
            outputs = self._device.run_model(self._session, placed, fetched, options)
        else:
            arrays = {name: on_host(tensor) for name, tensor in inputs.items()}
            session = self._serial_session if is_serial else self._session
            outputs = self._run_on_arrays(session, arrays, [*wanted, *self._guards.outputs], options)
        return self._guards.checked(outputs) if self._guards.computed else outputs

    async def _expected_bytes(
        self, inputs: Mapping[str, Array], wanted: Sequence[str], max_bytes: int, context: WorkContext
    ) -> int:
        """Return the bytes to plan for the outputs. Only a size that the graph itself confirms refuses a request."""
        declared = self.declared_outputs(inputs)
        specs = {name: spec for name, spec in declared.items() if name in wanted and UNKNOWN not in spec.shape}
        if sum(spec.nbytes for spec in specs.values()) > max_bytes:
            certain = await context.run(partial(self.certain_outputs, inputs), WAITS)
            specs = {name: spec for name, spec in certain.items() if name in specs}
            for name, spec in specs.items():
                check_fits(spec, max_bytes, f"output {name!r}")
        return sum(spec.nbytes for spec in specs.values())

    def certain_outputs(self, inputs: Mapping[str, TensorOrSpec | None]) -> dict[str, TensorSpec]:
        """Return the outputs whose shapes follow from the graph's nodes. That takes longer than a small run."""
        known = {name: each.shape for name, each in inputs.items() if each is not None and UNKNOWN not in each.shape}
        if len(known) < len(inputs):
            return {}
        shapes = self._shape_inference(tuple(known.items()))
        return {port.name: TensorSpec(port.dtype, shapes[port.name]) for port in self.outputs if port.name in shapes}

    @cached_property
    def _shape_inference(self) -> Callable[[tuple[tuple[str, Shape], ...]], dict[str, Shape]]:
        with suppress(Exception):  # The file is gone, or is not ONNX.
            if identity_of(self._path) == self._identity:
                skeleton = onnx_graph.without_weights(onnx_graph.read_graph(self._path))
                return lru_cache(maxsize=64)(partial(onnx_graph.infer_output_shapes, skeleton))
        return lambda input_shapes: {}

    def _run_on_arrays(
        self, session: Any, inputs: Mapping[str, Array], wanted: Sequence[str], options: Any
    ) -> dict[str, Array]:
        feeds = {name: _feed(name, tensor) for name, tensor in inputs.items()}
        # The model loaded, so a failure means that it cannot take these inputs.
        results = self._attempt(
            partial(self._run, session, list(wanted), feeds, options),
            InvalidArgumentError,
            "the model failed on these inputs",
        )
        # An input that passes straight through may come back as a view, and a resident one may change later.
        owned = (out.copy() if any(np.may_share_memory(out, x) for x in inputs.values()) else out for out in results)
        return dict(zip(wanted, map(canonical, owned), strict=True))

    def _run(self, session: Any, wanted: list[str], feeds: dict[str, Any], options: Any) -> list[Array]:
        if not self._gives_bf16:
            return list(session.run(wanted, feeds, options))
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        values = {name: wrap(feed) if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
        return [_fetched(value) for value in session.run_with_ort_values(wanted, values, options)]
