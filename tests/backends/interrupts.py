"""Injects a KeyboardInterrupt wherever Python could deliver one."""

import itertools
import sys


def interrupt_at_each_line(call):
    """Call it repeatedly, interrupted one line of eigenspan later each time. Yield after each."""
    for target in itertools.count():
        lines = itertools.count()

        def trace(frame, event, argument, lines=lines, target=target):
            if "eigenspan" not in frame.f_globals.get("__name__", ""):
                return None
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            pass
        else:
            assert target > 10
            return
        finally:
            sys.settrace(None)
        yield target
