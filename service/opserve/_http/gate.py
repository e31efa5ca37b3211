"""What every request passes: the keys, the limits on load, and afterwards the metrics and the log."""

import time

from starlette.types import ASGIApp, Receive, Scope, Send

from opserve._core.service import Service
from opserve._errors import OverloadedError
from opserve._http.access import Authenticator
from opserve._http.connections import Connections
from opserve._http.exchange import Exchange
from opserve._http.responses import refusal
from opserve._http.targets import HEALTH, Targets
from opserve._http.visit import HttpRequest
from opserve._observe.logs import RequestLog
from opserve._observe.metrics import Metrics
from opserve._store.budget import MemoryAccount


class Gate:
    """Requests that compute skip `routes`, whose routing and middleware cost more than a small op."""

    routes: ASGIApp

    def __init__(self, service: Service, exchange: Exchange, connections: Connections) -> None:
        self.in_flight = 0
        self._service, self._exchange, self._connections = service, exchange, connections
        self._access, self._targets = Authenticator(service.settings), Targets(service)
        self._log = RequestLog(service.settings)
        self.metrics = Metrics(self._readings)

    def _readings(self) -> dict[str, int]:
        budget = self._service.store.budget
        return {
            "memory_budget_bytes": budget.limit,
            "memory_used_bytes": budget.resident_bytes + budget.request_bytes,
            "memory_request_bytes": budget.request_bytes,
            "device_resident_bytes": self._service.store.device_copies.nbytes,
            "device_copied_bytes_total": self._service.store.device_copies.copied_bytes,
            "requests_in_flight": self.in_flight,
            "requests_queued": self._exchange.queued,
            "connections": len(self._connections),
        }

    def _admit(self, visit: HttpRequest, is_health: bool) -> None:
        has_place = self._connections.has_place(visit.connection)
        if self._service.stopping or not has_place:
            visit.close_afterwards()
        visit.may_write = self._access.check(visit.headers, needs_key=not is_health)
        if self._service.stopping and visit.record.kind != "probe":
            raise OverloadedError("the server is stopping")
        if not has_place and visit.record.kind != "probe":
            raise OverloadedError(f"the server has its {self._connections.limit} connections; see --max-connections")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].removesuffix("/") or "/"  # Stock clients treat a redirect as a failure.
        visit = HttpRequest(scope, receive, MemoryAccount(self._service.store.budget))
        record, bug, accepted = visit.record, None, False
        try:
            record.kind, record.name, handle = self._targets.find(scope["method"], scope["path"])
            self._admit(visit, scope["path"] in HEALTH)
            accepted = record.kind != "probe"
            self.in_flight += accepted
            if handle is None:
                await self.routes(scope, receive, visit.send)
            else:
                await self._exchange.answer(visit, handle)
        except Exception as error:
            response = refusal(visit, error)
            if response.status_code == 500:
                bug = error
            else:  # Its frames hold the request's memory, perhaps in a cycle, past the end of its account.
                error.__traceback__ = error.__context__ = None
            if not visit.has_replied:
                await response(scope, receive, visit.send)
        finally:
            self.in_flight -= accepted
            visit.account.close()
        seconds = time.monotonic() - record.started
        self.metrics.count(record, seconds)
        self._log.write(record, scope, seconds, bug)
        await visit.end(self._connections.stall_seconds)
