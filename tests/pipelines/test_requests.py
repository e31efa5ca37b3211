"""`POST /v2/pipeline`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.server import InProcess, binary_request, model_step, npy, step

X = np.float32([3, 1, 2])
TABLE = np.float32([[1], [2], [4]])


def test_ops_models_and_residents_in_one_request(server, name, backend):
    version = server.put(name, TABLE).version
    steps = [
        step("rows", "gather", x=f"@{name}", indices="$input.1"),
        step("bags", "segment_sum", data="$rows", segment_ids="$bag"),
        step("flat", "reshape", x="$bags", shape=[-1]),
        model_step("net", "versioned", x="$flat") | {"version": 2},
        step("best", "top_k", x="$net.y", k="$k"),
    ]
    inputs = {"input.1": np.array([0, -1, 1, 0]), "bag": np.array([1, 1, 0, 2]), "k": np.array([2])}
    reply = server.pipeline(steps, {"who": "$best.indices", "what": "$best.values"}, {"backend": backend}, **inputs)
    assert {key: value.tolist() for key, value in reply.outputs.items()} == {"who": [1, 0], "what": [10, 4]}
    ran = "native,ort-cpu" if backend == "native" else "ort-cpu"
    assert reply.json["parameters"] == {"backend": ran, "models": "versioned:2", "versions": f"{name}:{version}"}


def test_a_parameter_from_an_earlier_step(server):
    steps = [step("big", "greater_than", x="$x", y=1), step("n", "sum", x="$big"), step("top", "top_k", x="$x", k="$n")]
    assert server.pipeline(steps, {"out": "$top.values"}, x=X).out.tolist() == [3, 2]
    assert server.pipeline([step("top", "top_k", x="$x", k="$x")], {"out": "$x"}, x=X).is_invalid(
        "step 'top'", "k must"
    )


def test_shapes_that_only_values_tell(server):
    steps = [step("at", "nonzero", x="$x"), step("values", "gather_nd", x="$x", index="$at")]
    assert server.pipeline(steps, {"out": "$values"}, x=X - 1).out.tolist() == [2, 1]


def test_an_in_place_op_on_a_value_leaves_it_alone(server, name):
    server.put(name, X)
    steps = [step("changed", "scatter_nd_add_", x="$x", index=[[0]], updates=[1])]
    for reply in (
        server.pipeline(steps, {"new": "$changed", "old": "$x"}, x=X),
        server.pipeline(steps, {"new": "$changed", "old": "$x"}, {"x": f"@{name}"}),
    ):
        assert (reply.outputs["new"][0], reply.outputs["old"][0], server.fetch(name)[0]) == (4, 3, 3)


def test_files_from_curl(server, tmp_path):
    document = json.dumps({"steps": [step("s", "sum", x="$x")], "outputs": {"out": "$s"}})
    (tmp_path / "p.json").write_text(document, "utf-8-sig")
    np.save(tmp_path / "x.npy", X)
    command = ["curl", "-sSf", "-F", "x=@x.npy", "-F", "pipeline=@p.json", f"{server.url}/v2/pipeline", "-o", "out.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npy") == 6
    assert server.post(f"/v2/pipeline?pipeline={document.replace(' ', '')}", npy(X)).out == 6


# Run, this step would fail on its index. So an error that names a later step was found before any work.
FAILS_WHEN_RUN = step("a", "gather", x="$x", indices=[9])


@pytest.mark.parametrize(
    ("later", "status", "words"),
    [
        (step("b", "summ", x="$a"), 404, "did you mean 'sum'"),
        (step("b", "sum", x="$a", dimz=0), 400, "did you mean 'dims'"),
        (step("b", "sum", x="$a", dims=[1]), 400, "dim 1 is outside"),
        (step("b", "sum", x="$a", dims="one"), 400, "dims must be"),
        (step("b", "sum"), 400, "needs the tensor 'x'"),
        (step("b", "sum", x="a"), 400, "a tensor or a number"),
        (step("b", "sum", x="$b"), 400, "no earlier step"),
        (step("b", "sum", x="$a.values"), 400, "gives $a.out"),
        (step("b", "sum", x="@absent"), 404, "'absent'"),
        (step("b", "sum", x="$a", backend="gpu"), 400, "backend must be"),
        (step("b", "bitwise_not", x="$a"), 400, "does not take FP32"),
        (step("b", "top_k", x="$a", k=2), 400, "k is 2"),
        (step("b", "top_k", x="$a", k=1, out="@t"), 400, "several outputs"),
        (step("b", "sum", x="$a", if_version=1), 400, "if_version is for"),
        (step("b", "full", shape=[2**50], value=0), 413, "the limit is"),
        (model_step("b", "nothing", x="$a"), 404, "no model 'nothing'"),
        (model_step("b", "scalar", x="$a"), 400, "must be FP32 []"),
        (model_step("b", "two", a="$a"), 400, "needs the input 'b'"),
        (model_step("b", "double", x=[1]), 400, "must be a reference"),
        ({"name": "b", "op": "sum", "model": "double"}, 400, "either an op"),
        ({"name": "b", "op": "sum", "arguments": {}}, 400, "did you mean 'args'"),
    ],
)
def test_checks_come_before_work_and_name_their_step(server, later, status, words):
    reply = server.pipeline([FAILS_WHEN_RUN, later], {"out": "$a"}, x=X)
    assert reply.is_error(status, reply.json["code"], "step 'b'", words)


def test_shapes_are_followed_through_a_model(server):
    steps = [FAILS_WHEN_RUN, model_step("m", "double", x="$x"), step("b", "reshape", x="$m", shape=[2])]
    assert server.pipeline(steps, {"out": "$b"}, x=X).is_invalid("step 'b'", "with 3 elements")
    assert server.pipeline(steps[:2], {"out": "$m"}, x=X).is_invalid("step 'a'", "indices[0] is 9")


def test_a_model_may_belie_its_declared_shape(tmp_path):
    models.save(tmp_path / "twice.onnx", "twice (float[n] x) => (float[n] y) { y = Concat<axis=0>(x, x) }")
    with InProcess(models=tmp_path) as server:
        steps = [model_step("m", "twice", x="$x"), step("next", "add", x="$m", y=1)]
        assert server.pipeline(steps, {"out": "$next"}, x=X).out.tolist() == [4, 2, 3] * 2


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (None, "needs the member pipeline"),
        ([], "must be an object"),
        ({"steps": {}}, "must be a list"),
        ({"format": 2, "steps": []}, "format 1, not 2"),
        ({"steps": [], "output": {}}, "did you mean 'outputs'"),
        ({"steps": [step("s", "sum", x="$x")]}, "needs outputs"),
        ({"steps": [step("1st", "sum", x="$x")]}, "steps[0] needs a name"),
        ({"steps": [step("x", "sum", x="$x")]}, "same name"),
        ({"steps": [step("s", "sum", x="$x")] * 2}, "same name"),
        ({"steps": [], "outputs": {"out": "x"}}, "must be a reference"),
        ({"steps": [step("t", "top_k", x="$x", k=1)], "outputs": {"out": "$t"}}, "$t.values, $t.indices"),
        ({"steps": [step("w", "sum", x="$x", out="@w"), step("s", "sum", x="$x")]}, "only the last step may write"),
    ],
)
def test_bad_documents(server, document, words):
    assert server.post("/v2/pipeline", *binary_request({"x": X}, pipeline=document)).is_invalid(words)


def test_the_number_of_steps_is_limited(server):
    steps = [step(f"s{n}", "add", x=f"$s{n - 1}" if n else "$x", y=1) for n in range(257)]
    assert server.pipeline(steps[:256], {"out": "$s255"}, x=X).out.tolist() == [259, 257, 258]
    assert server.pipeline(steps, {"out": "$s256"}, x=X).is_error(413, "too_large", "256")


def test_the_timeout_is_honoured_between_steps(server, name):
    steps = [
        step("s0", "full", shape=[1 << 24], value=1.0),
        *(step(f"s{n + 1}", "sigmoid", x=f"$s{n}") for n in range(200)),
    ]
    reply = server.pipeline([*steps, step("w", "sum", x="$s200", out=f"@{name}")], None, {"timeout": 300_000})
    assert reply.is_error(504, "timeout", "step 's")
    assert server.get(f"/v2/tensors/{name}").status == 404


def test_intermediates_are_freed_and_fusion_needs_none():
    chain = [step("s0", "full", shape=[1000_000], value=1, datatype="FP32")]
    chain += [step(f"s{n + 1}", "add", x=f"$s{n}", y=1) for n in range(20)]
    lookup = [step("rows", "gather", x="$t", indices="$i"), step("bags", "segment_max", data="$rows", segment_ids="$i")]
    inputs = {"t": np.ones((1, 1000), np.float32), "i": np.zeros(10_000, int)}
    with InProcess(max_memory_bytes=10_000_000) as server:
        assert server.pipeline(chain, {"out": "$s20"}).out[0] == 21
        assert server.pipeline(chain, {"a": "$s0", "b": "$s20"}).is_error(413, "too_large", "step 's2'")
        assert server.pipeline(lookup, {"out": "$bags"}, **inputs).out.sum() == 1000
        assert server.pipeline(lookup, {"out": "$bags"}, {"opserve_fuse": False}, **inputs).is_error(413, "too_large")
        assert server.pipeline(lookup, {"out": "$bags", "too": "$rows"}, **inputs).is_error(413, "too_large")


def test_a_write_with_outputs_and_its_retry(server, name):
    version, at = server.put(name, X).version, f"@{name}"
    steps = [step("i", "argmin", x=at, keep_dim=True), step("w", "scatter_nd_add_", x=at, index="$i", updates=10)]
    first, again = (
        server.pipeline(steps, {"before": at, "after": "$w"}, {"if_version": version}, {"Idempotency-Key": name})
        for _ in range(2)
    )
    assert (first.outputs["before"].tolist(), first.outputs["after"].tolist()) == ([3, 1, 2], [3, 11, 2])
    assert (again.body, first.version, server.fetch(name).tolist()) == (first.body, version + 1, [3, 11, 2])
    assert server.pipeline(steps, None, {"if_version": version}).is_error(409, "conflict")
    assert server.pipeline(steps).json["outputs"] == []


def test_a_reply_that_cannot_be_sent_writes_nothing(server, name):
    steps = [step("c", "cast", x="$x", datatype="BF16"), step("w", "sum", x="$x", out=f"@{name}")]
    assert server.pipeline(steps, {"out": "$c"}, None, {"Accept": "application/json"}, x=X).is_error(406, "unsupported")
    assert server.get(f"/v2/tensors/{name}").status == 404


def test_a_writing_pipeline_is_atomic_from_its_first_read(server, name):
    a, b = f"@{name}.a", f"@{name}.b"
    for each in (a, b):
        server.op("full", shape=[50_000], value=0, out=each)

    def raise_the_other(n):
        """Each sets one tensor to the larger of both, plus 1. Run one at a time, they count up."""
        steps = [step("both", "concat", x=a, y=b), step("top", "max", x="$both"), step("zeros", "multiply", x=a, y=0)]
        steps += [step("next", "add", x="$top", y=1), step("w", "add", x="$zeros", y="$next", out=(a, b)[n % 2])]
        return int(server.pipeline(steps, {"out": "$next"}).out)

    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(raise_the_other, range(60))) == list(range(1, 61))


def test_a_repeated_pipeline_follows_new_values_and_shapes(server, name):
    steps = [
        step("top", "top_k", x=f"@{name}", k="$k"),
        step("s", "segment_sum", data="$top.values", segment_ids="$ids"),
    ]

    def run(table, k, ids):
        server.put(name, np.float32(table))
        return server.pipeline(steps, {"out": "$s"}, k=np.array(k), ids=np.array(ids))

    assert run([1, 2, 3], 2, [0, 0]).out.tolist() == [5]
    assert run([1, 2, 3], 2, [2, 0]).out.tolist() == [2, 0, 3]
    assert run([1, 2, 3], 3, [0, 0]).is_invalid("step 's'")
    assert run([1, 2, 3, 9], 2, [0, 0]).out.tolist() == [12]
    assert run([1], 2, [0, 0]).is_invalid("step 'top'")
