"""Where a server on `cuda` runs its ops and pipelines, and when it waits for the GPU."""

import re

import numpy as np
import pytest

from tests.support.server import step

RNG = np.random.default_rng(0)
TABLE = RNG.integers(-9, 9, (700, 8)).astype(np.float32)
IDS = np.arange(40) * 7
ROWS = step("rows", "gather", x="@table", indices="$ids")


@pytest.fixture(scope="module")
def cuda(card_server):
    with card_server() as server:
        server.put("table", TABLE)
        yield server


@pytest.fixture(scope="module")
def watched(watched_server):
    with watched_server() as server:
        server.put("table", TABLE)
        assert server.op("sum", x="@table").status == 200
        yield server


def ran_on(reply):
    assert reply.status == 200, reply.body
    return reply.headers["Opserve-Backend"]


def test_an_op_runs_where_its_data_is(cuda, name):
    assert ran_on(cuda.op("sum", x=TABLE)) == "native"
    assert ran_on(cuda.op("sum", x="@table", backend="native")) == "native"
    for reply in (cuda.op("sum", x="@table", dims=0), cuda.op("sum", x=TABLE, dims=0, backend="cuda")):
        assert (ran_on(reply), reply.out.tolist()) == ("cuda", TABLE.sum(0).tolist())
    assert ran_on(cuda.op("add", x="@table", y=1, out=f"@{name}")) == "cuda"
    np.testing.assert_array_equal(cuda.fetch(name), TABLE + 1)


def test_what_it_lacks_runs_on_native_unless_it_was_named(cuda):
    complex_row = np.ones(8, np.complex64)
    for op, arguments in (("unique", {}), ("equal", {"y": complex_row})):
        assert ran_on(cuda.op(op, x="@table", **arguments)) == "native"
        assert cuda.op(op, x="@table", backend="cuda", **arguments).is_error(400, "unsupported", "cuda has no kernel")


def test_a_request_that_names_cuda_never_runs_elsewhere(cuda, name):
    version = cuda.put(name, TABLE).version
    update = {"x": f"@{name}", "index": np.array([[0]]), "updates": TABLE[1:2]}
    assert cuda.op("scatter_nd_update_", **update, backend="cuda").is_error(400, "unsupported", "on the host")
    steps = [step("write", "scatter_nd_update_", x=f"@{name}", index=[[0]], updates="$row")]
    assert cuda.pipeline(steps, None, {"backend": "cuda"}, row=TABLE[1:2]).is_error(400, "unsupported", "on the host")
    assert cuda.op("scatter_nd_update_", **update).version == version + 1
    assert ran_on(cuda.op("greater_than_", x=f"@{name}", y=0, backend="cuda")) == "cuda"
    np.testing.assert_array_equal(cuda.fetch(name), TABLE[[1, *range(1, 700)]] > 0)


def test_a_tensor_over_the_limit_is_left_to_native(card_server):
    with card_server("--max-device-bytes", TABLE.nbytes - 1) as server:
        server.put("table", TABLE)
        assert ran_on(server.op("sum", x="@table")) == "native"
        assert server.op("sum", x="@table", backend="cuda").is_error(400, "unsupported", "--max-device-bytes")
        server.put("bad", np.array([0, 700]))
        assert server.op("gather", x="@table", indices="@bad").is_invalid("indices[1] is 700")


def test_values_on_the_card_as_indices_parameters_and_writes(cuda, name):
    cuda.put(name, np.zeros((8, 8), np.float32))
    steps = [
        ROWS,
        step("best", "argmax", x="$rows", axis=1),
        step("bags", "segment_sum", data="$rows", segment_ids="$best"),
        step("k", "min", x="$ids"),
        step("top", "top_k", x="$bags", k="$k"),
        step("where", "nonzero", x="$top.values"),
        step("distinct", "unique", x="$best"),
        step("column", "unsqueeze", x="$best", axis=1),
        step("write", "scatter_nd_add_", x=f"@{name}", index="$column", updates="$rows"),
    ]
    reply = cuda.pipeline(steps, {"where": "$where", "distinct": "$distinct.values"}, ids=IDS + 2)
    best, bags = TABLE[IDS + 2].argmax(axis=1), np.zeros((8, 8))
    np.add.at(bags, best, TABLE[IDS + 2])
    np.testing.assert_array_equal(reply.outputs["where"], np.argwhere(-np.sort(-bags)[: best.max() + 1, :2]))
    np.testing.assert_array_equal(reply.outputs["distinct"], np.unique(best))
    np.testing.assert_array_equal(cuda.fetch(name), bags)
    assert ran_on(reply) == "cuda,native"


@pytest.mark.parametrize(
    "later",
    [
        [],
        [step("later", "unique", x="$picked")],
        [step("later", "gather", x="$picked", indices="$far", backend="native")],
        [step("later", "reshape", x="$picked", shape="$far")],
        [step("later", "segment_sum", data="$picked", segment_ids="$ids", num_segments=300)],
        [step("later", "add", x="$picked", y=1, out="@never")],
    ],
    ids=["alone", "host", "native-follows-it", "fails-too", "fused", "write"],
)
def test_a_bad_index_on_the_card_fails_its_own_step_and_changes_nothing(cuda, later):
    steps = [
        ROWS,
        step("best", "argmax", x="$rows", axis=1),
        step("far", "multiply", x="$best", y=2**40),
        step("picked", "gather", x="@table", indices="$far"),
        *later,
    ]
    on_native = cuda.pipeline(steps, {"out": "$best"}, {"backend": "native"}, ids=IDS)
    assert on_native.is_invalid("picked", "outside [-700, 700)")
    assert cuda.pipeline(steps, {"out": "$best"}, ids=IDS).is_invalid(on_native.json["error"])
    assert cuda.get("/v2/tensors/never").status == 404


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fused_steps_give_what_native_gives(cuda, name, dtype, largest):
    cuda.put(name, TABLE.astype(dtype))
    steps = [
        step("rows", "gather", x=f"@{name}", indices="$ids"),
        step("by_rows", "matmul", x="$rows", y=f"@{name}", transpose_y=True),
        step("a", "top_k", x="$by_rows", k=3, largest=largest),
        step("columns", "transpose", x="$rows"),
        step("by_columns", "matmul", x=f"@{name}", y="$columns"),
        step("b", "top_k", x="$by_columns", k=3, axis=0, largest=largest),
        step("negative", "subtract", x="$a.indices", y=700),
        step("picked", "gather", x=f"@{name}", indices="$negative"),
        step("bags", "segment_sum", data="$picked", segment_ids="$ids"),
    ]
    outputs = {"a": "$a.values", "b": "$b.values", "at": "$b.indices", "bags": "$bags"}
    reply = cuda.pipeline(steps, outputs, ids=IDS)
    plain = cuda.pipeline(steps, outputs, {"backend": "native", "opserve_fuse": False}, ids=IDS)
    assert ran_on(reply) == "cuda"
    for output, expected in plain.outputs.items():
        np.testing.assert_array_equal(reply.outputs[output], expected, strict=True)


def events_of(server, steps):
    """Return what a pipeline makes the GPU do, with each run of launches as one word."""
    seen = len(server.log)
    assert server.pipeline(steps, {"out": f"${steps[-1]['name']}"}, ids=IDS).status == 200
    events = " ".join(re.sub(r"launch.*", "launch", each) for each in re.findall(r"gpu (.*)", server.log[seen:]))
    return re.sub(r"launch( launch)*", "launch", events)


def test_a_pipeline_waits_for_the_card_only_at_its_end_or_for_a_shape(watched):
    steps = [
        ROWS,
        step("best", "argmax", x="$rows", axis=1),
        step("again", "gather", x="@table", indices="$best"),
        step("whole", "cast", x="$again", datatype="INT32"),
        step("sums", "segment_sum", data="$whole", segment_ids="$best", num_segments=8),
    ]
    assert events_of(watched, steps) == "launch read 4 read 4 read 4 read 256"  # Three flags come before the result.
    unknown_length = [ROWS, step("where", "nonzero", x="$rows"), step("last", "max", x="$where")]
    assert events_of(watched, unknown_length) == "launch read 8 launch read 8"


def test_running_out_of_memory_fails_one_request_and_a_broken_card_ends_the_server(watched_server, tmp_path):
    def health():
        return [server.get(f"/v2/health/{kind}").status for kind in ("live", "ready")]

    with watched_server(env={"SWITCHES": str(tmp_path)}) as server:
        server.put("table", TABLE)
        (tmp_path / "pool-is-full").touch()
        assert server.op("sum", x="@table").is_error(413, "too_large", "CUDA ran out of memory")
        (tmp_path / "pool-is-full").unlink()
        assert (server.op("sum", x="@table").out, health()) == (TABLE.sum(), [200, 200])
        (tmp_path / "broken").touch()
        assert server.op("sum", x="@table").is_error(503, "overloaded", "illegal memory access")
        assert health() == [503, 503]
        assert server.op("scatter_nd_add_", x="@table", index=np.array([[0, 0]]), updates=np.float32([5])).status == 200
        assert server.op("sum", x="@table", backend="native").out == TABLE.sum() + 5
