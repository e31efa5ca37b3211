"""gRPC's own reflection client finds the service, and calls it with no .proto file."""

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.server import Server

INFERENCE = "inference.GRPCInferenceService"


def test_a_client_that_has_no_files():
    with Server("--grpc-port", 0) as server, grpc.insecure_channel(server.grpc_address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {INFERENCE, "grpc.health.v1.Health"} <= set(database.get_services())
        pool = descriptor_pool.DescriptorPool(database)
        method = pool.FindServiceByName(INFERENCE).methods_by_name["ModelConfig"]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = channel.unary_unary(f"/{INFERENCE}/{method.name}", request.SerializeToString, reply.FromString)
        assert call(request(name="ops.sum")).config.input[0].name == "x"
        assert database.FindFileContainingSymbol(method.full_name).name == "inference.proto"
        with pytest.raises(KeyError):
            pool.FindMessageTypeByName("inference.Absent")


def test_reflection_needs_the_key():
    listing = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    key = [("authorization", "Bearer secret")]
    with (
        Server("--grpc-port", 0, "--api-key", "secret") as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        call = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        assert [INFERENCE.encode() in reply for reply in call(iter([listing] * 2), metadata=key)] == [True, True]
        for message, metadata, code in ((listing, (), "UNAUTHENTICATED"), (b"\xff", key, "INVALID_ARGUMENT")):
            with pytest.raises(grpc.RpcError) as refusal:
                list(call(iter([message]), metadata=metadata))
            assert refusal.value.code().name == code
