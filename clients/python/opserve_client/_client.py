"""The blocking client."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from opserve_client import _calls, _own_calls, _table_calls, _text_calls
from opserve_client._errors import OpserveError
from opserve_client._handles import Handle, LazyMethods
from opserve_client._op_methods import OpMethods
from opserve_client._options import Options
from opserve_client._table_calls import Columns
from opserve_client._tables import Table
from opserve_client._text_calls import Ranked
from opserve_client._transport import CallContext, Transport
from opserve_client._values import TensorLike
from opserve_client._warnings import warn
from opserve_client._wire.tensors import Array

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 300.0
DEFAULT_RETRIES = 7  # The retries take about 7 s in all, which is enough for a server to restart.


class Client(OpMethods[Array, dict[str, Array]], LazyMethods[Handle]):
    """A connection pool to one server, with a method for each op. It is safe to share between threads.

    `timeout` limits each whole call, in seconds; None means no limit. `headers` are sent with every request.
    A call that gets a 502, a 503 or a failed connection is retried up to `retries` times, and a write is still
    applied only once. `api_key` is the server's API key or its read-only key.
    """

    _handle_type = Handle

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._transport = Transport(url, headers or {}, api_key)
        self._timeout = timeout
        self._retries = retries

    @property
    def url(self) -> str:
        return self._transport.url

    def _run(self, call: _calls.Call[T], timeout: float | None, retry: bool = True, started: float | None = None) -> T:
        if timeout is None:
            timeout = self._timeout
        retries = self._retries if retry else 0
        context = CallContext(timeout, retries, started)
        return call.run(self._transport, context)

    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any:
        return self._run(_calls.run_op(self, op, tensors, parameters, options), options.get("timeout"))

    def put(
        self,
        name: str,
        tensor: TensorLike,
        *,
        if_version: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Handle:
        """Upload a resident tensor. `progress` is called with the bytes sent so far and the total."""
        return self._run(_calls.put(Handle(self, name), tensor, if_version, progress), timeout)

    def tensor(self, name: str, *, timeout: float | None = None) -> Handle:
        """Return a handle to an existing resident tensor."""
        return Handle(self, name).refresh(timeout=timeout)

    def fetch(self, *handles: Handle, backend: str | None = None, timeout: float | None = None) -> tuple[Array, ...]:
        """Fetch the values of several handles in one request. Steps that they share are computed once."""
        return self._run(_calls.fetch(handles, backend), timeout)

    def list_tensors(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Return the name, datatype, shape and version of each resident tensor."""
        return self._run(_calls.list_tensors(), timeout)

    def create_table(
        self, name: str, columns: Columns, key_datatype: Any = "INT64", *, timeout: float | None = None
    ) -> Table:
        """Make a keyed table, unless it exists with this schema. A column is (datatype, shape of one row's value)."""
        table = Table(self, name)
        return self._run(_table_calls.create(name, columns, key_datatype, table._update_metadata), timeout)

    def table(self, name: str, *, timeout: float | None = None) -> Table:
        """Return a handle to an existing keyed table."""
        table = Table(self, name)
        return self._run(_table_calls.describe(name, table._update_metadata), timeout)

    def list_tables(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Return the name, schema, rows and version of each keyed table."""
        return self._run(_table_calls.list_tables(), timeout)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, TensorLike],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Run a model, by default its newest version, and return its outputs by name."""
        started = time.monotonic()
        if not outputs and _calls.is_lazy(inputs.values()):
            metadata = self.model_metadata(model, version=version, timeout=timeout)
            outputs = [output["name"] for output in metadata["outputs"]]
        return self._run(_calls.infer(self, model, inputs, outputs, version), timeout, started=started)

    def call(self, op: str, /, *, timeout: float | None = None, **arguments: Any) -> Any:
        """Run any op by its name, a plug-in too. It returns an array, or a dict if the op has several outputs."""
        if op in vars(OpMethods) and not op.startswith("_"):
            return getattr(self, op)(**arguments, timeout=timeout)
        return self._run(_own_calls.call(self, op, arguments), timeout)

    def predict(
        self, model: str, rows: Any, *, version: int | str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Return a prediction for each row of a data frame, or of a list of dicts or of bare rows."""
        return self._run(_own_calls.predict(model, rows, version), timeout)

    def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        input_type: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> Array:
        """Return a row of FP32 for each text, or one vector for one string.

        `prompt_name` or `input_type` chooses among the model's prompts. Unless it may `truncate`, a text that is too
        long for the model is an error.
        """
        return self._run(_text_calls.embed(model, texts, prompt_name, input_type, truncate), timeout)

    def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[Ranked]:
        """Return the `index`, `score` and `document` of each document, or of the best `top_n`, best first."""
        return self._run(_text_calls.rerank(model, query, documents, top_n, prompt_name, truncate), timeout)

    def model_metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Return a model's versions, inputs and outputs."""
        return self._run(_calls.model_metadata(model, version), timeout)

    def list_models(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Return the model repository's index: the name, version, state and reason of each model."""
        return self._run(_calls.list_models(), timeout)

    def load_model(self, model: str, *, timeout: float | None = None) -> None:
        """Load a model from the server's folder, or reload it."""
        warnings = self._run(_calls.manage_model(model, "load"), timeout)
        warn(*warnings)

    def unload_model(self, model: str, *, timeout: float | None = None) -> None:
        """Stop serving a model. Requests in progress still finish."""
        warnings = self._run(_calls.manage_model(model, "unload"), timeout)
        warn(*warnings)

    def finish(self, error: OpserveError, *, timeout: float | None = None) -> Any:
        """Send the write that raised `error` again, and return its result. It is applied exactly once."""
        return self._run(_calls.unfinished(error), timeout)

    def is_ready(self, model: str | None = None, *, timeout: float | None = None) -> bool:
        """Return whether the server, or one of its models, answers and is ready."""
        try:
            return self._run(_calls.check_ready(model), timeout, retry=False)
        except OpserveError:
            return False

    def close(self) -> None:
        """Close the idle connections."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
