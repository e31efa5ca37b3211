"""The parent of several workers. It deals the connections out, and replaces a worker that dies.

It has no thread and no event loop, so that it can fork at any time.
"""

import logging
import multiprocessing
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from opserve._api.listening import grpc_host, listen, resolve, tls_context, url_of
from opserve._cli.logs import start_logging
from opserve._cli.worker import Inheritance, run_worker
from opserve._runtime.errors import StartupError
from opserve._runtime.settings import Settings
from opserve._server.workers.shared import OWNER, Shared, State, Worker
from opserve_kernels._api import BACKENDS

_TICK_SECONDS = 0.05
_RESTART_SECONDS = 1  # A worker is started no more often than this, in case it dies at once every time.
_log = logging.getLogger("opserve")


class _Child(NamedTuple):
    process: BaseProcess
    channel: socket.socket


def _reserve_grpc_port(settings: Settings) -> socket.socket | None:
    """Hold the port without listening on it. Each worker then listens there, and the system deals the calls out."""
    if settings.grpc_port is None:
        return None
    family, address = resolve(settings, settings.grpc_port)
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(address)
    except OSError as error:
        raise StartupError(f"cannot listen for gRPC on {settings.host} port {settings.grpc_port}: {error}") from None
    return holder


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listener = listen(settings)
        self._listener.setblocking(False)
        self._grpc_holder = _reserve_grpc_port(settings)
        self._grpc_port = self._grpc_holder.getsockname()[1] if self._grpc_holder else None
        self._shared = Shared(settings.workers, has_gpu=BACKENDS[settings.backend].device_module is not None)
        self._children: dict[int, _Child] = {}
        self._next_start = [0.0] * settings.workers
        self._dealt = 0
        self._signals = 0
        self._has_been_ready = False
        self._is_stopping = False
        self._failure: str | None = None

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)
        url = url_of(self._listener, self._settings)
        if self._settings.models:
            _log.info("loading the models, while %s answers health checks", url)
        while self._children or not self._is_stopping:
            if not self._is_stopping:
                self._start_missing()
            self._wait_and_deal()
            self._bury_dead()
            self._act_on_signals()
            if not self._has_been_ready and all(self._shared.is_serving):
                self._has_been_ready = True
                if self._grpc_port is not None:
                    _log.info("gRPC is on %s:%d", grpc_host(self._settings), self._grpc_port)
                _log.info("listening on %s", url)
        if self._failure:
            raise StartupError(self._failure)

    def _note_signal(self, *_: object) -> None:
        self._signals += 1

    def _act_on_signals(self) -> None:
        if self._signals and not self._is_stopping:
            self._stop()
        if self._signals > 1:
            for child in self._children.values():
                child.process.kill()

    def _stop(self) -> None:
        self._is_stopping = True
        for child in self._children.values():
            child.process.terminate()

    def _start_missing(self) -> None:
        for number in range(self._settings.workers):
            # The owner goes first, so that a wrong setting or a locked data folder is reported once.
            may_start = number == OWNER or self._has_been_ready or self._shared.states[OWNER] != State.DOWN
            if number not in self._children and may_start and time.monotonic() >= self._next_start[number]:
                self._start(number)

    def _start(self, number: int) -> None:
        self._next_start[number] = time.monotonic() + _RESTART_SECONDS
        self._shared.note_death(number)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        inherited = Inheritance(Worker(number, self._shared), os.getpid(), theirs, self._grpc_port)

        def live() -> None:
            self._listener.close()
            run_worker(self._settings, inherited)

        process = multiprocessing.get_context("fork").Process(target=live, name=f"opserve-worker-{number}")
        process.start()
        theirs.close()
        ours.setblocking(False)
        self._children[number] = _Child(process, ours)
        _log.info("worker %d is process %d", number, process.pid)

    def _takers(self) -> list[_Child]:
        """Return the workers that may be given a connection. While none is ready, the owner answers the probes."""
        shared = self._shared
        serving = [child for number, child in self._children.items() if shared.is_serving[number]]
        if serving or self._is_stopping or OWNER not in self._children or shared.states[OWNER] == State.DOWN:
            return serving
        return [self._children[OWNER]]

    def _wait_and_deal(self) -> None:
        """Wait a moment, and hand a new connection to the next worker in turn. One whose channel is full is passed."""
        takers = self._takers()
        if not select.select([self._listener] if takers else [], [], [], _TICK_SECONDS)[0]:
            return
        self._bury_dead()
        channels = [child.channel for child in self._takers()]
        with_room = select.select([], channels, [], _TICK_SECONDS)[1]
        if with_room:
            self._dealt += 1
            with suppress(OSError), self._listener.accept()[0] as accepted:
                socket.send_fds(with_room[self._dealt % len(with_room)], [b"c"], [accepted.fileno()])

    def _bury_dead(self) -> None:
        for number, child in list(self._children.items()):
            if child.process.exitcode is not None:
                self._shared.note_death(number)
                del self._children[number]
                child.channel.close()
                if not self._is_stopping:
                    self._note_death(number, child.process.exitcode)
                child.process.close()

    def _note_death(self, number: int, status: int) -> None:
        if not self._has_been_ready:
            self._failure = f"worker {number} ended with status {status} before the server was ready"
        elif number == OWNER and self._settings.data is None:
            self._failure = (
                f"the worker that held the tensors and tables ended with status {status}, and with no --data"
            )
            self._failure += " they are lost"
        else:
            _log.warning("worker %d ended with status %d, and is being replaced", number, status)
            return
        self._stop()


def supervise(settings: Settings) -> None:
    if sys.platform != "linux":
        raise StartupError("--workers needs Linux")
    start_logging(settings.log_format, uses_thread=False)
    tls_context(settings)  # A wrong certificate is reported once, and before anything slow is done.
    _Supervisor(settings).run()
