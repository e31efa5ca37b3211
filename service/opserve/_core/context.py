"""All that a request carries through the server, apart from its own data."""

from collections.abc import Callable
from typing import TypeVar

from opserve._errors import ForbiddenError, RequestCancelledError
from opserve._observe.record import RequestRecord
from opserve._scheduler.context import WorkContext
from opserve._scheduler.scheduler import Scheduler
from opserve._store.budget import MemoryAccount
from opserve_kernels._api import WouldBlockError, caller, meter

T = TypeVar("T")
LONG_TEXT_BYTES = 1 << 15  # Arguments that came from more text than this are too slow to read on the event loop.


class RequestContext(WorkContext):
    """A request's rights and memory account, beside its deadline and its cancellation."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord, account: MemoryAccount, may_write: bool) -> None:
        super().__init__(scheduler, record)
        self.account, self.may_write = account, may_write

    def check_may_write(self) -> None:
        if not self.may_write:
            raise ForbiddenError("a read key may not write a tensor or a table, or load or unload a model")

    def attempt(self, work: Callable[[], T]) -> T:
        """Charge what the work allocates. After a commit that could refuse a write which has been made."""
        held, meter.charge = self.account.held, None if self.is_committed else self.account.charge
        caller.check_present = self._check_present
        try:
            return work()
        except WouldBlockError:
            self.account.shrink_to(held)
            raise
        finally:
            meter.charge = caller.check_present = None

    def _check_present(self) -> None:
        if self.is_cancelled and not self.is_committed:
            raise RequestCancelledError("the caller left, so its work was stopped")
