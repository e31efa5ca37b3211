"""Warnings that point at the caller's line."""

import itertools
import sys
import traceback
import warnings


def warn(*messages: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda frame: frame.f_globals.get("__package__") == __package__, frames)
    level = len(list(ours)) + 1
    for message in messages:
        warnings.warn(message, stacklevel=level)
