"""The server's warnings, and the errors for spellings that would mean something else on a handle than in PyTorch."""

import asyncio
import operator

import numpy as np
import pytest

from opserve_client import AsyncClient, Client, save_pipeline
from tests.support import models
from tests.support.server import InProcess

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("word", "op"),
    [("add", "add"), ("sub", "subtract"), ("mul", "multiply"), ("truediv", "divide"), ("matmul", "matmul")]
    + [(word, f"bitwise_{word}") for word in ("and", "or", "xor")],
)
def test_an_augmented_operator_writes_nothing(client, server, name, done, word, op):
    x = np.array([[6, 3], [1, 2]], np.int32 if "bitwise" in op else np.float32)
    w, apply, wanted = client.put(name, x), getattr(operator, f"i{word}"), getattr(operator, f"__{word}__")(x, x.T)
    with pytest.raises(TypeError, match=rf"w\.{op}\(y, out=w\)"):
        apply(w, x.T)
    assert done(apply(w * 1, x.T).numpy()).tolist() == wanted.tolist()
    assert server.fetch(name).tolist() == x.tolist()
    done(getattr(w, op)(x.T, out=w))
    assert server.fetch(name).tolist() == wanted.tolist()


def test_where_with_the_condition_second(client, name, done):
    t = client.put(name, np.float32([-1, 0, 2]))
    for first, mask in ((t, t > 0), (t * 2, ~(t <= 0) & True), (t, np.array([False, False, True]))):
        with pytest.raises(TypeError, match=r"mask\.where\(t, other\)"):
            first.where(mask, 0)
        assert done(first.astype(bool).where(mask, 0).numpy()).tolist() == [0, 0, 1]


def test_where_with_the_condition_first(client, name, done):
    t = client.put(name, np.float32([-1, 0, 2]))
    assert done((t > 0).where(t, 0).numpy()).tolist() == [0, 0, 2]
    assert done(t.where(t * 2, 7).numpy()).tolist() == [-2, 7, 4]
    for condition in (
        t > 0,
        ~(t <= 0).reshape(shape=3),
        (t > 0).cast(datatype=bool),
        client.lazy([False, False, True]),
    ):
        assert done(condition.where(t > 1, t < 0).numpy()).tolist() == [True, False, True]


def test_a_load_or_unload_that_breaks_a_pipeline(tmp_path):
    async def manage(action):
        async with AsyncClient(server.url) as client:
            return await getattr(client, action)("net")

    models.scale(tmp_path / "net.onnx", 2)
    with InProcess(models=tmp_path) as server, Client(server.url) as client:
        y = client.lazy_infer("net", {"x": client.placeholder("x", "FP32", [-1])})["y"]
        save_pipeline(tmp_path / "p.pipeline.json", {"y": y})
        for run in (lambda action: getattr(client, action)("net"), lambda action: asyncio.run(manage(action))):
            for action in ("load_model", "unload_model"):
                models.scale(tmp_path / "net.onnx", 2)
                run("load_model")
                client.load_model("p")
                models.save(tmp_path / "net.onnx", "renamed (float[n] x) => (float[n] z) { z = Neg(x) }")
                with pytest.warns(UserWarning, match="pipeline 'p' cannot run") as caught:
                    assert run(action) is None
                assert [warning.filename for warning in caught] == [__file__]
