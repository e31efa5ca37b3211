"""Sends requests to several shards concurrently. A request that waits for them holds no thread."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import DeadlineError, IncompleteError, RequestCancelledError
from opserve._runtime.link import Message
from opserve._tables.cluster.shard import Answer, Shard
from opserve_kernels._api import OpError

T = TypeVar("T")
_POLL_TIMEOUT_SECONDS = 1
_GRACE_SECONDS = 5  # A write whose caller has left goes on for this long, so that it is seldom left half done.


async def side_by_side(work: Mapping[Shard, Coroutine[Any, Any, T]], context: RequestContext) -> list[T]:
    """Run the shards' coroutines concurrently. Return every result, or raise the first error."""
    tasks = [asyncio.create_task(each) for each in work.values()]
    try:
        return await context.wait(asyncio.gather(*tasks))
    except DeadlineError:
        raise _cause_of_delay(list(work)) from None
    finally:
        for task in tasks:
            task.cancel()


def _cause_of_delay(shards: Sequence[Shard]) -> OpError:
    for shard in shards:
        if not shard.is_ready:
            return shard.absence()
    return DeadlineError("the request's timeout passed before the shards answered")


async def ask(messages: Mapping[Shard, Message], context: RequestContext) -> list[Answer]:
    return await side_by_side({shard: shard.ask(message, context) for shard, message in messages.items()}, context)


async def poll(shards: Sequence[Shard], message: Message, context: RequestContext) -> dict[Shard, dict[str, Any]]:
    """Send a message to each shard, and return the JSON of those that answer in time and without an error."""
    if not shards:
        return {}
    tasks = {each: asyncio.create_task(each.ask(message, context)) for each in shards}
    try:
        done, _ = await asyncio.wait(tasks.values(), timeout=_POLL_TIMEOUT_SECONDS)
    finally:
        for task in tasks.values():
            task.cancel()
    return {shard: task.result().read()[0] for shard, task in tasks.items() if task in done and not task.exception()}


class Change:
    """One write to some shards, in one round or several. After an error, it tells whether any may have applied it."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._maybe_applied: set[int] = set()  # These shards have applied their part, or may have.

    async def prepare(self, shards: Sequence[Shard]) -> None:
        """Wait for the shards, so that nothing is sent while one is known to be missing."""
        if not all(shard.is_ready for shard in shards):
            await side_by_side({shard: shard.wait_until_ready() for shard in shards}, self._context)

    async def send(
        self, messages: Mapping[Shard, Message], harmless: tuple[type[OpError], ...] = ()
    ) -> dict[Shard, Answer]:
        """Return the answers, without those of the shards that refused with a `harmless` error."""
        context = self._context
        tasks = {
            shard: asyncio.create_task(shard.ask(message, context, self._maybe_applied))
            for shard, message in messages.items()
        }
        outcomes = asyncio.gather(*tasks.values(), return_exceptions=True)
        try:
            await context.wait(asyncio.shield(outcomes))
        except DeadlineError:
            raise self._failure(_cause_of_delay(list(tasks))) from None
        except RequestCancelledError:
            await asyncio.wait([outcomes], timeout=_GRACE_SECONDS)
            raise
        finally:
            for task in tasks.values():
                task.cancel()
        for error in outcomes.result():
            if isinstance(error, BaseException) and not isinstance(error, harmless):
                if isinstance(error, OpError):
                    raise self._failure(error)
                raise error
        return {shard: task.result() for shard, task in tasks.items() if not task.exception()}

    def _failure(self, cause: OpError) -> OpError:
        if not self._maybe_applied:
            return cause
        return IncompleteError(
            f"some shards may have taken the write and others not, because {cause}."
            " To complete it, send the same request again, with the same Idempotency-Key"
        )
