"""The command line.

Every command's module is imported at every start, so each imports NumPy, LLVM and rich only when it runs.
"""

import sys
from collections.abc import Sequence

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    try:
        from corewise._cli.app import dispatch  # here, so that Ctrl-C is quiet during the imports too

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
