import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.server import Server, head, npy

# In this server, `is_empty` of seven elements keeps its worker until a file appears.
WITH_A_SLOW_OP = """
import os, time
from opserve._cli import main
from opserve_kernels._api import OPS, WAITS
from opserve_kernels._native.kernels import KERNELS

def is_empty(out, x):
    while x.size == 7 and not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.01)
    out.fill(x.size == 0)

KERNELS["is_empty"] = is_empty
object.__setattr__(OPS["is_empty"], "cost", lambda tensors, plan: WAITS)
main()
"""


class BusyServer(Server):
    workers = 8

    def __init__(self, release_file, *flags):
        self.release = release_file.touch
        self._links = ExitStack()
        command = [sys.executable, "-c", WITH_A_SLOW_OP]
        super().__init__("--threads", 1, *flags, command=command, env={"RELEASE": str(release_file)})

    def begin(self, path, body=b"", method="POST"):
        """Send a request, and leave its reply unread."""
        return self._links.enter_context(self.socket(head(method, path, content_length=len(body)) + body))

    def occupy(self, count=workers, path="/v2/ops/is_empty"):
        links = [self.begin(path, b"" if "@" in path else npy(np.zeros(7))) for _ in range(count)]
        self.wait_for("requests_in_flight", count)
        return links

    def __exit__(self, *error):
        self.release()
        self._links.close()
        super().__exit__(*error)


@pytest.fixture
def busy_server(tmp_path):
    return lambda *flags: BusyServer(tmp_path / "release", *flags)
