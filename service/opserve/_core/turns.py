"""Runs a request's work under the locks of its tensors, by a short cut where there is one."""

from collections.abc import Awaitable, Callable, Collection

from opserve._core.context import RequestContext
from opserve._core.messages import Reply
from opserve._core.writes import parse_reply
from opserve._scheduler.context import NeedsFullTurnError
from opserve._store.store import Store
from opserve._store.transaction import Transaction, WriteIntent


async def in_transaction(
    store: Store,
    context: RequestContext,
    reads: Collection[str],
    write: WriteIntent | None,
    work: Callable[[Transaction], Awaitable[Reply]],
    may_be_small: bool = True,
) -> Reply:
    """Assume at first that the work is small, so that it may overtake a writer or share a commit.

    If it proves not to be, it has changed nothing, and starts again with a full turn.
    """
    held = context.account.held
    try:
        async with store.transaction(context, reads, write, may_be_small) as transaction:
            return parse_reply(transaction.earlier_reply) if transaction.earlier_reply else await work(transaction)
    except NeedsFullTurnError:
        context.account.shrink_to(held)
    return await in_transaction(store, context, reads, write, work, may_be_small=False)
