"""What only Triton's HTTP client has: tensors as JSON, and compressed bodies."""

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support.triton import tensor


@pytest.mark.parametrize("kind", ["http"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_an_op_and_models(client, binary, compression):
    def infer(model, name, array, output, **options):
        sent, wanted = [tensor(triton, name, array, binary_data=binary)], [triton.InferRequestedOutput(output, binary)]
        options |= {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
        return client.infer(model, sent, outputs=wanted, **options).as_numpy(output)

    x = np.float32([[1, 2], [3, np.inf]])
    assert infer("ops.sum", "x", x, "out", parameters={"dims": "1"}, timeout=10**8).tolist() == [3, np.inf]
    assert infer("ops.argmax", "x", x, "out").tolist() == 3
    assert infer("versioned", "x", x[0], "y", model_version="2").tolist() == [2, 4]
    assert infer("text", "a", np.array(["é"], object), "twice").tolist() == ["éé".encode() if binary else "éé"]
