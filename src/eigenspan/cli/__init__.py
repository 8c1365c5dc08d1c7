"""The command line. It imports neither scikit-learn nor torch."""

import os
import sys
from collections.abc import Sequence

from .._backends import HOST
from .._utils import print_note
from .arguments import build_parser

# For a smaller matrix, importing SciPy takes longer than its faster eigensolver saves in one fit.
_MIN_SCIPY_SIZE = 1000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Any failure is one line on standard error."""
    args = build_parser().parse_args(argv)
    try:
        HOST.tuning = HOST.tuning._replace(min_scipy_size=_MIN_SCIPY_SIZE)
        from .commands import COMMANDS  # It raises without the `cli` extra.

        COMMANDS[args.command](args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The consumer of standard output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        reason = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}."
        print_note(f"Error: {reason}")
        return 1
    finally:
        del HOST.tuning
    return 0
