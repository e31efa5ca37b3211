"""Checks that a handle is used only on its own server, since another server may have a tensor of the same name."""

from collections.abc import Iterable
from typing import Any

from opserve_client._errors import InvalidArgumentError, error_from_reply
from opserve_client._reference import is_tensor, upstream_nodes
from opserve_client._transport import CallContext, Request, Transport
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import WireError


def first_owner(values: Iterable[Any]) -> Any:
    """Return the client of the first handle among `values` that belongs to a server, or None."""
    return next((value._owner for value in values if is_tensor(value) and value._owner is not None), None)


def _instance_id(transport: Transport, context: CallContext) -> object:
    """Ask a server for the random id that it chose at startup. An older server has none."""
    response = transport.send(Request("GET", "/v2"), context)
    if response.status != 200:
        raise error_from_reply(response.status, bytes(response.body))
    try:
        return parse_object(response.body).get("instance")
    except WireError:
        return None


def check_same_server(ours: Transport, values: Iterable[Any], context: CallContext) -> None:
    """Check that the handles in `values`, and all that they read, belong to the server that `ours` connects to.

    No answer is cached, because a URL may lead to another server by the next call.
    """
    if not (handles := list(filter(is_tensor, values))):
        return
    handles += [value for node in upstream_nodes(handles) for value in node.args.values() if is_tensor(value)]
    by_address = {handle._owner._transport.address: handle for handle in handles if handle._owner is not None}
    by_address.pop(ours.address, None)
    for handle in by_address.values():
        theirs = handle._owner._transport
        our_id, their_id = _instance_id(ours, context), _instance_id(theirs, context)
        # One server gives two ids if it restarts between the requests, so a mismatch is checked again.
        if their_id is None or (our_id != their_id and _instance_id(ours, context) != their_id):
            what = f"@{handle.name}" if handle._is_resident else "an expression"
            where = "another server" if our_id or their_id else "a server that reports no instance id"
            raise InvalidArgumentError(
                f"{what} belongs to {where}, {theirs.url}, so it cannot be used on {ours.url};"
                " pass its .numpy(), or get a handle from this server's client"
            )
