"""Clients and handles in other processes."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest

from opserve_client import AsyncClient, Client

WORKER = """
import asyncio, inspect, pickle, sys
client, table, expression, outputs = pickle.load(sys.stdin.buffer)
done = lambda result: asyncio.run(result) if inspect.iscoroutine(result) else result
print(table.shape, done(client.sum(table)), done((expression * 2 + table).numpy()), done((outputs["y"] + 1).numpy()))
"""


@pytest.fixture(params=[Client, AsyncClient])
def things(request, server, name, done):
    """A client that has a connection, a resident tensor, a long expression and a model's outputs."""
    client = request.param(server.url, timeout=60)
    expression = table = done(client.put(name, np.float32([1, 2])))
    for _ in range(250):
        expression = expression + np.float32(1)
    yield client, table, expression, client.lazy_infer("double", {"x": table})
    done(client.close())


def test_another_process_continues_an_expression(things):
    worker = subprocess.run([sys.executable, "-c", WORKER], input=pickle.dumps(things), capture_output=True)
    assert worker.stdout == b"(2,) 3.0 [503. 506.] [3. 5.]\n", worker.stderr


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_work_beside_their_originals(things, done, duplicate):
    client, table, expression, outputs = map(duplicate, things)
    assert (table.name, table.version) == (things[1].name, things[1].version)
    assert done(client.sum(expression - things[1] + table + outputs["y"])) == 509


def test_a_client_works_after_a_fork(things, done):
    client, table, *_ = things
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(done(client.sum(table))))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert results.get() == done(client.sum(table)) == 3
