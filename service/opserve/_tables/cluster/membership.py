"""Joins a Ray cluster, starts or finds the shards' actors, watches them through restarts, and stops them."""

import asyncio
import logging
import re
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError

from opserve._runtime.errors import StartupError
from opserve._runtime.settings import ClusterSettings
from opserve._tables.cluster.layout import RESHARDING
from opserve._tables.cluster.shard import FAILED, READY, RESTARTING, STARTING, STOPPED, Shard, Status

_NAME = re.compile(r"shard-(\d+)-of-(\d+)")
_CONNECT_SECONDS = 5
_START_SECONDS = 30  # After this long, a front serves without the shards that are still missing.
_JOIN_SECONDS = 3  # It waits only this long for a cluster that was there before it.
_RETRY_SECONDS = 0.1
_LOOK_UP_SECONDS = 1
_log = logging.getLogger("opserve")


class Report(NamedTuple):
    status: Status
    settings: ClusterSettings
    folder_id: str | None  # This is known once the folder has been checked.


def _connect(address: str, name: str) -> None:
    """Join a cluster that its owner has started. Any other form of address would make Ray start one, or a proxy."""
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and "/" not in host):
        raise StartupError(f"--ray must be the head's HOST:PORT, or auto, not {address!r}")
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, namespace=name, log_to_driver=False, logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError, ValueError, RayError) as error:
        raise StartupError(f"cannot join the Ray cluster at {address}, of which this must be a node: {error}") from None


def _running() -> dict[str, int]:
    """Return the name of each shard's actor, with the number of shards in its cluster."""
    matches = map(_NAME.fullmatch, ray.util.list_named_actors())
    return {match[0]: int(match[2]) for match in matches if match}


def _look_up(name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def stop_cluster(address: str, name: str) -> int:
    """End the shards, and return how many there were."""
    _connect(address, name)
    actors = [actor for actor in map(_look_up, _running()) if actor is not None]
    for actor in actors:
        ray.kill(actor)
    while _running():
        time.sleep(_RETRY_SECONDS)
    return len(actors)


class Membership:
    def __init__(self, settings: ClusterSettings, actor_class: type) -> None:
        """`actor_class` is what Ray runs for each shard."""
        self._actor_class = actor_class
        _connect(settings.ray_address, settings.name)
        running = _running()
        self._settings = settings
        self._is_new = not running
        other_counts = set(running.values()) - {settings.shards}
        if other_counts:
            count = other_counts.pop()
            raise StartupError(f"the cluster {settings.name!r} has {count} shards, not {settings.shards}. {RESHARDING}")
        self.shards = [Shard(number) for number in range(settings.shards)]
        self._reports: dict[int, Report] = {}
        self._watchers: list[asyncio.Task[None]] = []

    def _name_of(self, shard: Shard) -> str:
        return f"shard-{shard.number}-of-{len(self.shards)}"

    def _start(self, shard: Shard) -> Any:
        """Create the shard's actor, unless another front has, and start watching it."""
        settings = self._settings
        actor = (
            ray.remote(self._actor_class)
            .options(
                name=self._name_of(shard),
                get_if_exists=True,
                lifetime="detached",
                max_restarts=-1,
                scheduling_strategy="SPREAD",
                num_cpus=settings.threads,
                memory=settings.memory_bytes,
            )
            .remote(settings, shard.number)
        )
        self._watchers.append(asyncio.create_task(self._watch(shard, actor)))
        return actor

    def _note(self, shard: Shard, status: Status) -> None:
        if (status.state, status.problem) != (shard.status.state, shard.status.problem):
            level = logging.INFO if status.state in (READY, STARTING) else logging.WARNING
            _log.log(level, "shard %d: %s", shard.number, ": ".join(filter(None, [status.state, status.problem])))
        shard.note(status)

    def _status_in(self, shard: Shard, report: Report) -> Status:
        """Return the reported status, or FAILED if the shard uses another folder than this front or the others do."""
        if report.settings.data != self._settings.data:
            problem = f"it is running on --shard-data {report.settings.data}, not {self._settings.data}"
        elif report.folder_id and {each.folder_id for each in self._reports.values()} - {None, report.folder_id}:
            problem = "its node sees another cluster.json than the others do; all must reach the same --shard-data"
        else:
            self._reports[shard.number] = report
            return report.status
        return report.status._replace(state=FAILED, address=None, problem=problem)

    async def _watch(self, shard: Shard, actor: Any) -> None:
        report = None
        while True:
            try:
                report = await actor.report.remote(report)
                self._note(shard, self._status_in(shard, report))
            except ActorDiedError as error:
                report = None
                found = await asyncio.to_thread(_look_up, self._name_of(shard))
                if found is None:
                    self._reports.pop(shard.number, None)
                    problem = str(error).strip().splitlines()[-1] if error.actor_init_failed else None
                    self._note(shard, Status(FAILED if problem else STOPPED, problem=problem))
                    actor = await self._wait_for_new_actor(shard)
                else:
                    actor = found
                    await self._note_death(shard)
            except RayError:
                report = None
                await self._note_death(shard)

    async def _note_death(self, shard: Shard) -> None:
        if shard.status.state != FAILED:  # Keep showing why it failed, until the restarted shard reports.
            self._note(shard, Status(RESTARTING))
        await asyncio.sleep(_RETRY_SECONDS)

    async def _wait_for_new_actor(self, shard: Shard) -> Any:
        """Wait until another front starts the shard. This one must not undo `opserve cluster stop`."""
        while True:
            actor = await asyncio.to_thread(_look_up, self._name_of(shard))
            if actor is not None:
                return actor
            await asyncio.sleep(_LOOK_UP_SECONDS)

    def _has_seen_folder(self) -> bool:
        return self.shards[0].status.state == FAILED or (0 in self._reports and bool(self._reports[0].folder_id))

    async def _start_all(self) -> None:
        """Start the shards. Shard 0 sets up a new folder, so the others start only once it has checked that."""
        first, *others = self.shards
        deadline = time.monotonic() + (_START_SECONDS if self._is_new else _JOIN_SECONDS)
        actor = self._start(first)
        while self._is_new and not self._has_seen_folder():
            if time.monotonic() > deadline:
                self._warn_of_waiting([first])
                deadline = time.monotonic() + _START_SECONDS
            await asyncio.sleep(_RETRY_SECONDS)
        if self._is_new and first.status.state == FAILED:
            ray.kill(actor)
            raise StartupError(f"shard 0 cannot start: {first.status.problem}")
        for shard in others:
            self._start(shard)
        while True:
            waiting = [shard for shard in self.shards if shard.status.state not in (READY, FAILED)]
            if not waiting:
                break
            if time.monotonic() > deadline:
                self._warn_of_waiting(waiting)
                break
            await asyncio.sleep(_RETRY_SECONDS)
        self._check_settings()

    def _warn_of_waiting(self, shards: list[Shard]) -> None:
        _log.warning(
            "still waiting for shard %s; each needs a node on which Ray has %d CPUs and %d bytes of memory free",
            ", ".join(str(shard.number) for shard in shards),
            self._settings.threads,
            self._settings.memory_bytes,
        )

    def _check_settings(self) -> None:
        failed = [shard for shard in self.shards if shard.status.state == FAILED]
        if failed and not self._reports:
            raise StartupError(f"shard {failed[0].number}: {failed[0].status.problem}")
        sizes = {(each.settings.memory_bytes, each.settings.threads) for each in self._reports.values()}
        if sizes - {(self._settings.memory_bytes, self._settings.threads)}:
            _log.warning("the shards keep the memory and threads that they started with, until `opserve cluster stop`")

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        try:
            await self._start_all()
            yield
        finally:
            for watcher in self._watchers:
                watcher.cancel()
            for shard in self.shards:
                shard.note(Status(STOPPED))
