"""Progress on stderr, for calls that take minutes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def watched_console() -> "Console | None":
    """Of stderr, if somebody is watching it."""
    # Imported here, so that a process which only runs layers does not pay for it.
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_terminal or console.is_jupyter else None


@contextlib.contextmanager
def progress_bar(
    console: "Console | None", title: str, total: int, done: int = 0
) -> Iterator[Callable[[], None]]:
    """Gives the function that advances it."""
    if console is None:
        yield lambda: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.advance(task)
