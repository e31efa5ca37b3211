"""The command: its flags, the order of its work, and its report."""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click
import numpy as np

from opserve._cli.bench.inputs import requests_inputs
from opserve._cli.bench.load import Address, Measurement, as_bytes, measure
from opserve._cli.call import key_option, named_values, url_option
from opserve_client import Client, InvalidArgumentError, OpserveError
from opserve_client._calls import Call, inference, model_path, response_parameters
from opserve_client._transport import Request
from opserve_client._wire.json_data import parse_object
from opserve_kernels._api import NAMES, Array, OpError

_MAX_REQUESTS = 256  # So many different requests take turns, unless they are too large to hold.
_MAX_PREPARED_BYTES = 1 << 28
_MAX_WARMUP_SECONDS = 1
_CLIENT_LIMIT = 0.8  # A client that is busy for this share of the time holds the rate down.
_PERCENTILES = (50, 90, 99)
_ROW = "{:>11} {:>10} {:>9} {:>9} {:>9} {:>10} {:>7}"


def _levels(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) for word in words):
        raise click.UsageError(f"--concurrency takes numbers of callers such as 1,8,32, not {text!r}")
    return [int(word) for word in words]


def _described(inputs: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {NAMES[each.dtype]} {list(each.shape)}" for name, each in inputs.items()) or "no input"


class _Bench:
    def __init__(self, client: Client, api_key: str | None, path: str, inputs: Iterator[dict[str, Array]]) -> None:
        self._client = client
        self._address = Address(*client._transport.address)
        first = next(inputs)
        self.inputs = _described(first)
        request = inference(f"{path}/infer", first, {})
        try:
            parameters = client._run(Call(request, response_parameters), None)
        except InvalidArgumentError as error:
            raise click.ClickException(f"{error}\nIt was sent {self.inputs}; --input and --shape change that") from None
        # A pipeline's batches are those of the models in it.
        steps = [each.rpartition(":") for each in parameters.get("models", "").split(",") if each]
        self._models = [model_path(name, version) for name, _, version in steps] or [path]
        self._requests = [as_bytes(self._address, api_key, request)]
        for _ in range(min(_MAX_REQUESTS, _MAX_PREPARED_BYTES // len(self._requests[0])) - 1):
            self._requests.append(as_bytes(self._address, api_key, inference(request.path, next(inputs), {})))

    def _counts(self) -> Array:
        """Return each model's nanoseconds of computing, its rows and its runs."""
        counts = np.zeros((len(self._models), 3))
        for at, path in enumerate(self._models):
            call = Call(Request("GET", f"{path}/stats"), lambda response: parse_object(response.body))
            for each in self._client._run(call, None)["model_stats"]:
                nanoseconds = sum(batch["compute_infer"]["ns"] for batch in each["batch_stats"])
                counts[at] += nanoseconds, each["inference_count"], each["execution_count"]
        return counts

    def _measure(self, concurrency: int, seconds: float, progress: Callable[[float], object]) -> Measurement:
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            return runner.run(measure(self._address, self._requests, concurrency, seconds, progress))

    def run(self, concurrency: int, seconds: float, progress: Callable[[float], object]) -> dict[str, Any]:
        self._measure(concurrency, min(seconds / 5, _MAX_WARMUP_SECONDS), lambda share: None)
        before = self._counts()
        measured = self._measure(concurrency, seconds, progress)
        _, rows, runs = max((self._counts() - before).tolist())
        latencies = np.array(measured.latencies) * 1000
        client_share = measured.client_seconds / measured.seconds
        return {
            "concurrency": concurrency,
            "requests": latencies.size,
            "seconds": measured.seconds,
            "requests_per_second": latencies.size / measured.seconds,
            **{f"p{each}_ms": np.percentile(latencies, each) if latencies.size else None for each in _PERCENTILES},
            "mean_batch": rows / runs if runs > 0 else None,
            "errors": measured.errors,
            "first_error": measured.first_error,
            "client_cpu_share": client_share,
            "client_is_limit": client_share >= _CLIENT_LIMIT,
        }


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    if sys.platform == "win32":
        return None
    import uvloop

    return uvloop.new_event_loop


def report(results: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    yield _ROW.format("concurrency", "requests/s", *(f"p{each} ms" for each in _PERCENTILES), "mean batch", "errors")
    for result in results:
        figures = [*(result[f"p{each}_ms"] for each in _PERCENTILES), result["mean_batch"]]
        cells = ["-" if each is None else f"{each:.2f}" for each in figures]
        yield _ROW.format(result["concurrency"], f"{result['requests_per_second']:.1f}", *cells, result["errors"])
    for result in results:
        at = f"At {result['concurrency']}"
        if result["errors"]:
            yield f"{at}, the first error was: {result['first_error']}"
        if result["client_is_limit"]:
            share = f"{result['client_cpu_share']:.0%}"
            yield f"{at}, this client was the limit, at {share} of a core. Run several of it, on another machine."


@click.command()
@click.argument("model")
@click.option("--model-version", help="The version to call. The default is the newest.")
@click.option("--concurrency", default="1,8,32", show_default=True, help="The numbers of callers to try, in turn.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    default=5.0,
    show_default=True,
    help="The time for each.",
)
@click.option(
    "--input",
    "given",
    multiple=True,
    metavar="NAME=VALUE",
    help="A .npy file, a .txt file with a text on each line, a picture, a JSON list, a number or a text.",
)
@click.option("--shape", "shapes", multiple=True, metavar="NAME=SIZES", help="The shape of a random input.")
@click.option("--batch-size", type=click.IntRange(1), help="The size of a free first axis. The default is 1.")
@click.option("--allow-writes", is_flag=True, help="Call a model that writes a tensor or a table.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@url_option
@key_option
def bench(
    model: str,
    model_version: str | None,
    concurrency: str,
    seconds: float,
    given: tuple[str, ...],
    shapes: tuple[str, ...],
    batch_size: int | None,
    allow_writes: bool,
    as_json: bool,
    url: str,
    api_key: str | None,
) -> None:
    """Measure a model's rate and latency on a running server. An input that is not given is random."""
    levels = _levels(concurrency)
    results: list[dict[str, Any]] = []
    try:
        with Client(url, api_key=api_key, retries=0) as client:
            metadata = client.model_metadata(model, version=model_version)
            if metadata.get("parameters", {}).get("writes") == "true" and not allow_writes:
                raise click.ClickException(f"{model!r} would store every request's inputs; --allow-writes lets it")
            inputs = requests_inputs(metadata["inputs"], named_values(given), named_values(shapes), batch_size)
            test = _Bench(client, api_key, model_path(model, model_version), inputs)
            with click.progressbar(length=100 * len(levels), label=model, file=sys.stderr) as bar:
                for level in levels:
                    results.append(
                        test.run(
                            level, seconds, lambda share: bar.update(round(100 * (len(results) + share)) - bar.pos)
                        )
                    )
    except (OpserveError, OpError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps({"model": model, "inputs": test.inputs, "results": results}, indent=1))
    else:
        click.echo("\n".join([f"Each request has {test.inputs}", *report(results)]))
    if any(result["errors"] for result in results):
        sys.exit(1)
