import asyncio
import inspect

import pytest

from opserve_client import AsyncClient, Client


class Awaited:
    """An object whose async methods are called as blocking ones, so that one test serves both clients."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        def blocking(*arguments, **options):
            result = getattr(self._target, name)(*arguments, **options)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

        return blocking


@pytest.fixture(params=["blocking", "async"])
def make_client(request):
    made = []
    with asyncio.Runner() as runner:

        def make(url, **options):
            made.append(
                Client(url, **options) if request.param == "blocking" else Awaited(AsyncClient(url, **options), runner)
            )
            return made[-1]

        yield make
        for client in made:
            client.close()


@pytest.fixture
def client(make_client, server):
    return make_client(server.url)


@pytest.fixture
def done():
    """The result of a call on a handle of either client."""
    return lambda result: asyncio.run(result) if inspect.iscoroutine(result) else result
