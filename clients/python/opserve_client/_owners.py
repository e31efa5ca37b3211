"""Checks that a handle is used only on its own server, since another server may have a tensor of the same name."""

from collections.abc import Iterable
from typing import Any

from opserve_client._errors import InvalidArgumentError, TransportError, error_from_reply
from opserve_client._reference import is_tensor, upstream_nodes
from opserve_client._transport import CallContext, Request, Transport
from opserve_client._wire.json_data import parse_object


def first_owner(values: Iterable[Any]) -> Any:
    """Return the client of the first handle among `values` that belongs to a server, or None."""
    for value in values:
        if is_tensor(value) and value._owner is not None:
            return value._owner
    return None


def _instance_id(transport: Transport, context: CallContext) -> object:
    """Ask a server for the random id that it chose at startup."""
    response = transport.send(Request("GET", "/v2"), context)
    if response.status != 200:
        raise error_from_reply(response.status, bytes(response.body))
    try:
        return parse_object(response.body)["instance"]
    except (ValueError, KeyError) as error:
        raise TransportError(f"the reply is not one of opserve's: {error}", response.status) from None


def _is_same_server(ours: Transport, theirs: Transport, context: CallContext) -> bool:
    our_id = _instance_id(ours, context)
    their_id = _instance_id(theirs, context)
    if our_id == their_id:
        return True
    # One server gives two ids if it restarts between the requests, so a mismatch is checked again.
    return _instance_id(ours, context) == their_id


def check_same_server(ours: Transport, values: Iterable[Any], context: CallContext) -> None:
    """Check that the handles in `values`, and all that they read, belong to the server that `ours` connects to.

    No answer is cached, because a URL may lead to another server by the next call.
    """
    handles = list(filter(is_tensor, values))
    if not handles:
        return
    for node in upstream_nodes(handles):
        handles.extend(filter(is_tensor, node.args.values()))
    by_address = {handle._owner._transport.address: handle for handle in handles if handle._owner is not None}
    by_address.pop(ours.address, None)
    for handle in by_address.values():
        theirs = handle._owner._transport
        if not _is_same_server(ours, theirs, context):
            what = f"@{handle.name}" if handle._is_resident else "an expression"
            raise InvalidArgumentError(
                f"{what} belongs to another server, {theirs.url}, so it cannot be used on {ours.url};"
                " pass its .numpy(), or get a handle from this server's client"
            )
