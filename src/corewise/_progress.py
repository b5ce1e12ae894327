"""Progress on stderr: a bar on a terminal, and one line anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(description: str, total: float, completed: int = 0) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_interactive:
        print(f"{description}...", file=sys.stderr)
    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task(escape(description), total=total, completed=completed)
        yield lambda amount: bar.advance(task, amount)
