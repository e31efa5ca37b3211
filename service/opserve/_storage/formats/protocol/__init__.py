"""The protobuf messages of the .proto files in this folder, which `make generate` compiles into descriptors.txtpb.

They live in a pool of their own, since tritonclient and KServe put the same names in protobuf's default pool.
"""

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format


@cache
def own_pool() -> Any:
    text = Path(__file__).with_name("descriptors.txtpb").read_text()
    pool = descriptor_pool.DescriptorPool()
    for file in text_format.Parse(text, descriptor_pb2.FileDescriptorSet()).file:
        pool.Add(file)
    return pool


@cache
def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(own_pool().FindMessageTypeByName(full_name))


def service_named(full_name: str) -> Any:
    return own_pool().FindServiceByName(full_name)
