"""`python -m tools.isolated COMMAND...` runs a command in new Linux network and PID namespaces.

The command has only a loopback device, and any process that it leaves behind is killed. Ray contacts outside addresses
if it can, so tests and benchmarks start it only this way.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main() -> int:
    if os.getpid() != 1 or not is_isolated():
        as_root = ["--map-root-user"] if os.getuid() else []
        os.execvp(_UNSHARE[0], [*_UNSHARE, *as_root, sys.executable, "-m", "tools.isolated", *sys.argv[1:]])
    with socket.socket() as control:  # A new namespace starts with its loopback device down.
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    command = subprocess.Popen(sys.argv[1:])
    while True:  # The first process of a namespace must reap orphaned processes too.
        pid, status = os.wait()
        if pid == command.pid:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
