"""The blocking client."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from opserve_client import _calls
from opserve_client._errors import OpserveError
from opserve_client._op_methods import OpMethods
from opserve_client._options import Options
from opserve_client._transport import Attempt, Transport
from opserve_client._values import TensorLike
from opserve_client._wire.tensors import Array

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 300.0


class Client(OpMethods[Array]):
    """A connection pool to one server, with a method for each op. Safe to share between threads.

    `timeout` bounds each whole call, in seconds; None waits for ever. `headers` go with every request.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._transport = Transport(url, headers or {})
        self._timeout = timeout

    def _run(self, call: _calls.Call[T], timeout: float | None) -> T:
        return call.finish(self._transport.send(call.request, Attempt(self._timeout if timeout is None else timeout)))

    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Array:
        return self._run(_calls.run_op(op, tensors, parameters, options), options.get("timeout"))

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
        return self._run(_calls.infer(model, inputs, outputs, version), timeout)

    def model_metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """A model's versions, inputs and outputs."""
        return self._run(_calls.model_metadata(model, version), timeout)

    def list_models(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """The repository's index: the name, version, state and reason of each model."""
        return self._run(_calls.list_models(), timeout)

    def load_model(self, model: str, *, timeout: float | None = None) -> None:
        """Load a model from the server's folder, or reload it."""
        self._run(_calls.manage_model(model, "load"), timeout)

    def unload_model(self, model: str, *, timeout: float | None = None) -> None:
        """Stop serving a model. Requests under way finish."""
        self._run(_calls.manage_model(model, "unload"), timeout)

    def is_ready(self, model: str | None = None, *, timeout: float | None = None) -> bool:
        """Whether the server, or one of its models, answers and is ready."""
        try:
            return self._run(_calls.check_ready(model), timeout)
        except OpserveError:
            return False

    def close(self) -> None:
        """Close the idle connections."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
