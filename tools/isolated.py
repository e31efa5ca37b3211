"""`python -m tools.isolated COMMAND...` runs a command with only a loopback device, and ends all that it leaves behind.

Ray contacts outside addresses unless it is stopped, so tests and benchmarks start it only in here. It needs Linux.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main() -> int:
    if os.getpid() != 1 or not is_isolated():
        as_root = ["--map-root-user"] if os.getuid() else []
        os.execvp(_UNSHARE[0], [*_UNSHARE, *as_root, sys.executable, "-m", "tools.isolated", *sys.argv[1:]])
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    command = subprocess.Popen(sys.argv[1:])
    while (ended := os.wait())[0] != command.pid:  # The first process of a namespace must collect the orphans.
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main())
