"""A shard: an ordinary server on a thread of its actor's process."""

import asyncio
import gc
import logging
import os
import secrets
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import ray

from opserve._api.app import App
from opserve._api.listening import listen
from opserve._api.server import HttpServer, run_event_loop
from opserve._cli.logs import start_logging
from opserve._cli.tuning import set_up_process
from opserve._runtime.errors import StartupError
from opserve._runtime.settings import ClusterSettings, Settings
from opserve._server.plane import DataPlane
from opserve._storage.disk.layout import FolderInUseError, claim
from opserve._tables.cluster.layout import check_layout, lay_out, shard_folder
from opserve._tables.cluster.membership import Report
from opserve._tables.cluster.parts import ShardTables
from opserve._tables.cluster.shard import FAILED, READY, STARTING, Address, Status, in_shards_terms
from opserve_kernels._api import NATIVE

_POLL_SECONDS = 30  # A call from a front that has died must end some time.
_LOCK_SECONDS = 0.2
_RETRY_SECONDS = 5  # A shard that cannot start ends after this long, so that Ray tries again.
_A_DAY = 86_400
_log = logging.getLogger("opserve")


def _server_settings(cluster: ClusterSettings, number: int) -> Settings:
    return Settings(
        host=ray.util.get_node_ip_address(),
        port=0,
        grpc_port=None,
        backend=NATIVE.name,
        threads=cluster.threads,
        models=None,
        model_name=None,
        strict_readiness=False,
        poll_seconds=0,
        data=shard_folder(cluster, number),
        max_request_bytes=cluster.memory_bytes,
        max_memory_bytes=cluster.memory_bytes,
        max_device_bytes=None,
        max_connections=16_384,
        max_queued=4096,
        stall_seconds=_A_DAY,  # In a download, a shard waits while all the others send a column.
        drain_seconds=0,
        api_key=secrets.token_urlsafe(32),
        read_key=None,
        no_auth=False,
        ssl_certfile=None,
        ssl_keyfile=None,
        log_format="json",
        access_log=False,
        keep_alive_seconds=_A_DAY,
        is_shard=True,
    )


class ShardActor:
    """Ray never restarts an actor whose constructor raised, so all that can fail is left to the thread."""

    def __init__(self, settings: ClusterSettings, number: int) -> None:
        runtime = ray.get_runtime_context()
        self._report = Report(Status(STARTING, runtime.get_node_id(), os.getpid()), settings, None)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        may_lay_out = number == 0 and not runtime.was_current_actor_reconstructed
        threading.Thread(target=self._live, args=(number, may_lay_out), name="opserve-shard", daemon=True).start()

    async def report(self, known: Report | None) -> Report:
        """Return as soon as there is news. Ray fails the call if the actor dies, which is how a front learns that."""
        if known == self._report:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)
        return self._report

    def _announce(self, state: str, problem: str | None = None, address: Address | None = None) -> None:
        def wake() -> None:
            changed = self._changed
            self._changed = asyncio.Event()
            changed.set()

        status = self._report.status._replace(state=state, address=address, problem=problem)
        self._report = self._report._replace(status=status)
        self._loop.call_soon_threadsafe(wake)

    def _live(self, number: int, may_lay_out: bool) -> None:
        start_logging("json")
        cluster = self._report.settings
        try:
            if may_lay_out:
                lay_out(cluster)
            self._report = self._report._replace(folder_id=check_layout(cluster, number))
            self._announce(STARTING)
            self._wait_for_lock(shard_folder(cluster, number))
            settings = _server_settings(cluster, number)
            run_event_loop(self._serve(set_up_process(settings)))
        except Exception as error:
            _log.error("shard %d failed: %s", number, error, exc_info=not isinstance(error, StartupError | OSError))
            self._announce(FAILED, in_shards_terms(str(error)))
        time.sleep(_RETRY_SECONDS)
        os._exit(1)

    def _wait_for_lock(self, folder: Path) -> None:
        while True:
            try:
                return claim(folder).close()
            except FolderInUseError as error:  # Ray has given the shard's old self up for dead, but it lives.
                self._announce(STARTING, str(error))
                time.sleep(_LOCK_SECONDS)

    async def _serve(self, settings: Settings) -> None:
        app = App(settings, partial(DataPlane, make_tables=ShardTables))
        listener = listen(settings)
        async with app.opened() as plane, HttpServer(app, settings).serving([listener]):
            assert plane.epoch
            assert settings.api_key
            await plane.start()
            gc.freeze()
            host, port, *_ = listener.getsockname()
            self._announce(READY, address=Address(host, port, plane.epoch.number, settings.api_key))
            await asyncio.Event().wait()  # Every acknowledged write is on disk, so a shard is only ever killed.
