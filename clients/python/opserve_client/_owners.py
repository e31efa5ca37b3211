"""Keeps each handle to its own server, where a name means what the caller thinks."""

from collections.abc import Iterable
from typing import Any

from opserve_client._addresses import is_one_server
from opserve_client._errors import InvalidArgumentError
from opserve_client._reference import is_tensor
from opserve_client._warnings import warn


def common_owner(values: Iterable[Any], client: Any = None) -> Any:
    """A client of the one server that `client` and the handles among `values` belong to. None if there is none."""
    for value in values:
        if not is_tensor(value) or (owner := value._owner) is None or owner is client:
            continue
        if client is None:
            client = owner
        elif not (verdict := is_one_server(client._transport.address, owner._transport.address)):
            what = f"@{value.name}" if value._is_resident else "an expression"
            ours, theirs = client._transport.url, owner._transport.url
            if verdict is not None:
                raise InvalidArgumentError(
                    f"{what} belongs to another server, {theirs}, so it cannot be used on {ours};"
                    " pass its .numpy(), or get a handle from this server's client"
                )
            warn(f"{what} belongs to {theirs}, which is taken to be the same server as {ours}; give both one URL")
    return client


def client_for(client: Any, owner: Any) -> Any:
    """The client that runs an expression of `owner` which was started on `client`."""
    if owner is None or owner is client:
        return client
    return owner if is_one_server(client._transport.address, owner._transport.address) is False else client
