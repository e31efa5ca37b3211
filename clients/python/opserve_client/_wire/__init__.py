"""The one codec for the Open Inference Protocol and its binary tensors. The SDK and the server both use it."""
