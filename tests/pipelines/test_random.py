"""Random pipelines give what their steps give one at a time, errors included, with fusion on and off."""

import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, call
from tests.support.server import step


class RandomPipeline:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.values, self.steps, self.error = {}, {}, [], None
        dtype = self.pick(np.float32, np.float64, np.int64)
        for _ in range(2):
            shape = self.pick((5,), (4, 3), (3, 2, 2), (6, 20), (40, 9))
            self.input((self.rng.normal(size=shape) * 4).round().astype(dtype))
        self.values = {f"${name}": value for name, value in self.inputs.items()}
        for _ in range(self.rng.integers(2, 8)):
            if not self.error:
                self.grow(self.pick(*self.values))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, array):
        self.inputs[name := f"in{len(self.inputs)}"] = array
        return f"${name}"

    def indices(self, low, high, shape):
        indices = np.asarray(self.rng.integers(low, max(high, 1), shape), self.pick(np.int32, np.int64))
        if indices.size and self.rng.random() < 0.04:
            indices.flat[-1] = high + 3
        return self.input(indices)

    def add(self, op, **args):
        name = f"s{len(self.steps)}"
        self.steps.append(step(name, op, **args))
        known = self.values | {f"${each}": value for each, value in self.inputs.items()}
        try:
            result = call(op, **{key: known[v] if str(v).startswith("$") else v for key, v in args.items()})
        except InvalidArgumentError as error:
            self.error = f"step '{name}': {error}"
            return None
        results = (
            {f"${name}.{key}": v for key, v in result.items()} if isinstance(result, dict) else {f"${name}": result}
        )
        self.values |= results
        return next(iter(results))

    def grow(self, source):
        x = self.values[source]
        axis = int(self.rng.integers(-x.ndim, x.ndim)) if x.ndim else 0
        match self.pick("lookup", "lookup", "reduce", "pair", "top", "turn", "mask") if x.ndim else "pair":
            case "lookup":
                picks = self.indices(-len(x), len(x), self.pick((7,), (7,), (200,), (3, 2), (0,), ()))
                rows = self.add("gather", x=source, indices=picks, **self.pick({}, {}, {"axis": 0}, {"axis": -x.ndim}))
                if rows and self.values[rows].ndim:
                    ids, mode = self.indices(0, 4, len(self.values[rows])), self.pick("sum", "mean", "min", "max")
                    self.add(f"segment_{mode}", data=rows, segment_ids=ids, num_segments=self.pick(None, 4))
                    if self.rng.random() < 0.8:
                        del self.values[rows]  # Nothing else reads the rows, so they can be fused away.
            case "reduce":
                self.add(self.pick("sum", "max"), x=source, dims=[axis], keep_dim=self.pick(True, False))
            case "pair":
                self.add(self.pick("add", "multiply", "subtract"), x=source, y=self.pick(source, 2))
            case "top":
                self.add("top_k", x=source, k=self.input(np.array(min(2, x.shape[axis]))), axis=axis)
            case "turn":
                self.add("transpose", x=source)
            case "mask":
                at = self.add("nonzero", x=source)
                self.add("gather_nd", x=source, index=at)


@pytest.mark.parametrize(
    "seeds",
    [range(300, 312), *(pytest.param(range(n, n + 50), marks=pytest.mark.thorough) for n in range(0, 300, 50))],
    ids=str,
)
def test_a_pipeline_equals_its_steps(server, backend, seeds):
    outcomes = set()
    for seed in seeds:
        made = RandomPipeline(seed)
        outputs = {reference: reference for reference in made.values}
        outcomes.add(made.error is None)
        for fuse in (True, False):
            reply = server.pipeline(made.steps, outputs, {"opserve_fuse": fuse, "backend": backend}, **made.inputs)
            if made.error:
                assert (reply.status, reply.json["error"]) == (400, made.error), seed
                continue
            for reference, got in reply.outputs.items():
                expected = made.values[reference]
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape), seed
                tolerance = 1e-5 * np.abs(expected).max(initial=1) if got.dtype.kind == "f" else 0
                np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, err_msg=f"seed {seed}")
            assert len(reply.outputs) == len(outputs)
    assert outcomes == {True, False}
