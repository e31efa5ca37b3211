"""Warnings that point at the caller's line."""

import sys
import traceback
import warnings


def warn(*messages: str) -> None:
    """Issue each message as a warning from the first stack frame outside this package."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__package__") != __package__:
            break
        level += 1
    for message in messages:
        warnings.warn(message, stacklevel=level)
