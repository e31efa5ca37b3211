"""Decides where and when work runs. Only computing holds a thread; all waiting happens on the event loop."""
