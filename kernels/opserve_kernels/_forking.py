"""Makes a fork wait for work that holds library locks. The child would otherwise inherit them, held by no thread."""

import os
import threading

# Hold it while compiling a loop or importing a back end.
no_fork = threading.RLock()
os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
