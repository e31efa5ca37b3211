"""Makes a fork wait for work that holds library locks. Otherwise the child would inherit locks that nobody releases."""

import os
import threading

# Hold this lock while compiling a loop or importing a back end.
no_fork = threading.RLock()
os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
