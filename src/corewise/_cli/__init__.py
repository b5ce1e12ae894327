"""The command line.

Every command's module is imported at every start, so each imports NumPy, LLVM and rich only when it runs.
"""

import sys
from collections.abc import Sequence
from itertools import pairwise

INTERRUPTED = 130

_ON_RANKS = ("run", "serve", "eval", "bench")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    try:
        from corewise._cli.app import dispatch  # here, so that Ctrl-C is quiet during the imports too

        arguments = sys.argv[1:] if arguments is None else arguments
        return _join_launcher(arguments) or dispatch(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED


def _join_launcher(arguments: Sequence[str]) -> int:
    """Under mpiexec or srun only rank 0 runs the command, so that no other takes its stdin, port or files."""
    from corewise._engine.parallel.launcher import launched

    is_alone = "--ranks=1" in arguments or ("--ranks", "1") in pairwise(arguments)
    if launched().size == 1 or not arguments or arguments[0] not in _ON_RANKS:
        return 0
    if is_alone and arguments[0] != "bench":  # which sweeps every --ranks that it is given
        return 0
    from corewise._cli import app, terminal
    from corewise._engine.parallel.launch import join
    from corewise._errors import CorewiseError

    try:
        join()
        if arguments[0] == "bench":
            raise CorewiseError(
                "bench starts fresh processes for what it measures, so it cannot use a launcher's. "
                "Run it by itself, with --ranks or --nodes."
            )
    except CorewiseError as error:
        terminal.note(f"error: {error}")
        return app.REFUSED
    return 0
