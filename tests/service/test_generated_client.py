"""A client that openapi-python-client generates from the server's own document."""

import importlib
import io
import subprocess
import sys

import numpy as np
import pytest

from tests.support.server import InProcess, npy


@pytest.mark.thorough
def test_a_generated_client_calls_the_op_that_it_is_named_for(tmp_path, monkeypatch):
    def module(name):
        return importlib.import_module(f"generated.{name}")

    with InProcess(api_key="k", headers={"Authorization": "Bearer k"}) as server:
        (tmp_path / "openapi.json").write_bytes(server.get("/openapi.json").body)
        (tmp_path / "config.yaml").write_text("post_hooks: []")
        options = "--path=openapi.json", "--config=config.yaml", "--meta=none", "--output-path=generated"
        command = [sys.executable, "-m", "openapi_python_client", "generate", *options, "--fail-on-warning"]
        subprocess.run(command, cwd=tmp_path, check=True)
        monkeypatch.syspath_prepend(tmp_path)
        types = module("models")
        server.put("t", np.array([1, 5]))
        with module("client").AuthenticatedClient(server.url, "k") as client:
            reply = module("api.ops.greater_than").sync(client=client, x="@t", y="2")
            assert reply.outputs[0].data == [False, True]
            assert server.fetch("t").tolist() == [1, 5]
            module("api.ops.greater_than_in_place").sync(client=client, x="@t", y="2")
            assert server.fetch("t").tolist() == [False, True]

            body = types.InferenceRequest(inputs=[types.Tensor("x", "FP32", [2, 2], [1, 2, 3, 4])])
            assert module("api.ops.sum_").sync(client=client, body=body, dims=[1]).outputs[0].data == [3, 7]
            file = module("types").File(io.BytesIO(npy(np.arange(3))))
            assert module("api.tensors.upload_tensor").sync_detailed("u", client=client, body=file).status_code == 200
            assert [each.name for each in module("api.tensors.list_tensors").sync(client=client).tensors] == ["t", "u"]
            assert module("api.tensors.tensor_metadata").sync("v", client=client).code == "not_found"
