"""The stock Triton client against a real server."""

import asyncio

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def tensor(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_an_op_and_models(client, binary, compression):
    def infer(model, name, array, output, **options):
        wanted = [triton.InferRequestedOutput(output, binary)]
        options |= {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
        return client.infer(model, [tensor(name, array, binary)], outputs=wanted, **options).as_numpy(output)

    x = np.float32([[1, 2], [3, np.inf]])
    assert infer("ops.sum", "x", x, "out", parameters={"dims": "1"}, timeout=10**8).tolist() == [3, np.inf]
    assert infer("ops.argmax", "x", x, "out").tolist() == 3
    assert infer("versioned", "x", x[0], "y", model_version="2").tolist() == [2, 4]
    assert infer("text", "a", np.array(["é"], object), "twice").tolist() == ["éé".encode() if binary else "éé"]


def test_health_metadata_and_management(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("ops.gather")) == (True,) * 3
    assert client.get_server_metadata()["name"] == "opserve"
    assert client.get_model_config("double")["max_batch_size"] == 0
    client.unload_model("triple")
    assert not client.is_model_ready("triple")
    client.load_model("triple")
    assert {"name": "triple", "version": "1", "state": "READY", "reason": ""} in client.get_model_repository_index()
    with pytest.raises(InferenceServerException, match="must be FP32"):
        client.infer("double", [tensor("x", np.int32([1]))])


def test_the_asyncio_client(server):
    async def infer():
        async with triton_aio.InferenceServerClient(server.address) as client:
            return (await client.infer("double", [tensor("x", np.float32([4]))])).as_numpy("y")

    assert asyncio.run(infer()).tolist() == [8]
