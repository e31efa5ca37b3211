"""Handles and op methods as NumPy's and PyTorch's users write them, against NumPy itself."""

import numpy as np
import pytest

from opserve_client import Client, InvalidArgumentError
from opserve_kernels import InvalidArgumentError as RefusedInProcess
from opserve_kernels import call
from tests.support.server import npy, step

X = np.arange(60, dtype=np.float32).reshape(5, 4, 3) - 20
ROWS = np.array([True, False, False, True, True])


@pytest.fixture
def blocking(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(params=["resident", "expression"])
def t(request, blocking, name):
    handle = blocking.put(name, X)
    return handle if request.param == "resident" else handle + 0


def random_key(rng):
    cuts = [slice(None), slice(None), slice(1, 3), slice(None, None, -1), slice(-2, None), slice(9, -9, -2)]
    choices = [*cuts, 0, -1, 3, None, ..., [2, 0, -1], np.array([[1], [0]]), ROWS, ROWS[:3], []]
    return tuple(choices[at] for at in rng.integers(len(choices), size=rng.integers(5)))


def test_an_index_means_what_it_does_in_numpy_or_is_refused(t):
    rng, answered = np.random.default_rng(0), 0
    for key in (random_key(rng) for _ in range(400)):
        try:
            got = t[key].numpy()
        except (IndexError, InvalidArgumentError):
            continue
        np.testing.assert_array_equal(got, X[key], str(key), strict=True)
        answered += 1
    assert answered > 200


def test_the_usual_forms_are_not_refused(t, blocking):
    for key in (
        np.s_[3:10],
        np.s_[:, -1],
        np.s_[..., None],
        [4, 1],
        ROWS,
        X > 3,
        np.s_[1, ..., 0],
        np.s_[:, :, ROWS[:3]],
    ):
        np.testing.assert_array_equal(t[key].numpy(), X[key], strict=True)
    np.testing.assert_array_equal(t[(t > 3) & (t < 9)].numpy(), X[(X > 3) & (X < 9)])
    np.testing.assert_array_equal(t[t[:, 0, 0] > 0].numpy(), X[X[:, 0, 0] > 0])
    np.testing.assert_array_equal(t[blocking.lazy([1, 0]) + 2].numpy(), X[[3, 2]])
    for key in 1.5, True, "a", ([0], [1]), (0, slice(None), [1]), ROWS[:4], blocking.lazy([1, 2]) > 0, 5:
        with pytest.raises((IndexError, InvalidArgumentError)):
            t[key].numpy()


def test_operators_and_conversions(t):
    for expression in (
        "abs(t)",
        "t**2",
        "2 ** (t / 9)",
        "t % 7",
        "-t // 4",
        "t.T",
        "t.astype(np.int16)",
        "t.reshape((4, 15))",
    ):
        got, expected = (eval(expression, {"t": each, "np": np}) for each in (t, X))
        np.testing.assert_allclose(got.numpy(), expected, rtol=1e-6, strict=True)
    assert t.sum().item() == X.sum()
    assert t[0, 0].top_k(2)["indices"].numpy().tolist() == [2, 1]
    with pytest.raises(TypeError):
        list(t)


def test_length_and_rank_are_those_of_a_tensor_that_exists(client, done, name):
    t = client.put(name, X)
    assert (len(t), t.ndim, done(t[1, 2, 0].item())) == (5, 3, X[1, 2, 0])
    with pytest.raises(TypeError, match="no length"):
        len(t + 1)
    with pytest.raises(AttributeError, match="no ndim"):
        (t + 1).ndim  # noqa: B018


def test_assignment_writes_rows(blocking, name):
    t, x = blocking.put(name, X), X.copy()
    for each in (t, x):
        each[[4, 0]] = np.ones((2, 4, 3))
        each[1] = [7, 8, 9]
        each[2:4] += 1
        each[each > 20] = -1
        each[ROWS] *= 2
    np.testing.assert_array_equal(t.numpy(), x)
    with pytest.raises(IndexError, match="only rows"):
        t[0, 1] = 0
    with pytest.raises(TypeError, match="only a resident"):
        (t + 1)[0] = 0


def test_other_names_and_positions_in_the_sdk(client):
    expected = X.sum(1, keepdims=True)
    for got in client.sum(X, axis=1, keepdims=True), client.sum(X, dim=1, keepdim=True), client.sum(X, 1, True):
        np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(client.gather(X, index=[2], axis=1), client.gather(X, [2], 1))
    assert client.unsqueeze([1], dim=0).shape == (1, 1)
    assert client.scatter_nd(indices=[[1]], updates=[5], shape=[2]).tolist() == [0, 5]
    assert (client.arange(3).tolist(), client.arange(1, 6, 2).tolist()) == ([0, 1, 2], [1, 3, 5])
    for wrong, words in [
        (lambda: client.gather(X, [0], dim=1), "take_along_axis"),
        (lambda: client.sum(X, 0, axis=1), "both"),
        (lambda: client.sum(X, dim=0, axis=0), "both"),
        (lambda: client.add(X, X, dim=0), "unexpected"),
        (lambda: client.top_k(X), "needs the argument 'k'"),
    ]:
        with pytest.raises(TypeError, match=words):
            wrong()


def test_other_names_over_http_and_in_process(server):
    expected = X.max(1, keepdims=True)
    np.testing.assert_array_equal(call("max", x=X, axis=1, keepdims=True), expected)
    np.testing.assert_array_equal(server.post("/v2/ops/max?dim=1&keepdim=true", npy(X)).out, expected)
    np.testing.assert_array_equal(server.op("gather", x=X, index=np.array([1])).out, X[[1]])
    assert server.pipeline([step("a", "argmax", x="$x", dim=0)], {"out": "$a"}, x=X[0]).out.tolist() == [3, 3, 3]
    assert server.op("gather", x=X, indices=0, dim=1).is_invalid("take_along_axis")
    assert server.op("sum", x=X, dims=0, axis=1).is_invalid("the same argument")
    with pytest.raises(RefusedInProcess, match="take_along_axis"):
        call("gather", x=X, index=[0], dim=0)
