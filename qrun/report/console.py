"""Terminal output: results go to stdout; errors, notes and progress go to stderr.

Rich markup is off, so strings are printed literally; styles come from `rich.text.Text`. Pass all text that
comes from a model or a file through `escape_text`.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, TextIO

from qrun.errors import QrunError

if TYPE_CHECKING:
    from rich.table import Table

_RICH_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE")  # Each can make Rich treat a pipe as a terminal.

if TYPE_CHECKING:
    from qrun.report.rich_console import stderr_console as stderr_console
    from qrun.report.rich_console import stdout_console as stdout_console
else:

    def __getattr__(name: str) -> object:
        """Provide the consoles on first use, because importing Rich takes 25 ms."""
        if name not in ("stdout_console", "stderr_console"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from qrun.report import rich_console

        return getattr(rich_console, name)


def _may_be_terminal(stream: TextIO) -> bool:
    return stream.isatty() or any(name in os.environ for name in _RICH_VARIABLES)


def get_terminal_width() -> int:
    return shutil.get_terminal_size().columns


def escape_text(value: object) -> str:
    """Return `value` on one line, with characters that are unprintable or invalid in XML as escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_quantity(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`, such as "1 node" or "1,200 nodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_line(*parts: str | tuple[str, str], to_stderr: bool = False) -> None:
    """Escape and print `parts`, each a string or a (text, style) pair, as one line.

    No line breaks are inserted, so `grep` finds the complete line.
    """
    styled = [
        (escape_text(part), "") if isinstance(part, str) else (escape_text(part[0]), part[1])
        for part in parts
    ]
    stream = sys.stderr if to_stderr else sys.stdout
    if not _may_be_terminal(stream):
        print("".join(text for text, _ in styled), file=stream, flush=True)
        return
    from rich.text import Text

    from qrun.report.rich_console import stderr_console, stdout_console

    console = stderr_console if to_stderr else stdout_console
    console.print(Text.assemble(*styled), soft_wrap=True)


def print_error(error: QrunError) -> None:
    print_line(("error: ", "bold red"), error.cause, to_stderr=True)
    if error.remedy:
        print_line(error.remedy, to_stderr=True)


def print_note(text: str) -> None:
    print_line(("note: ", "yellow"), text, to_stderr=True)


def create_table(*headers: str) -> Table:
    """Return an empty table. A header that starts with `>` aligns its column right; other columns wrap."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header.startswith(">"):
            table.add_column(header[1:], justify="right", no_wrap=True)
        else:
            table.add_column(header, overflow="fold")
    return table


@contextlib.contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar if stderr is a terminal.

    Yield a callback `(done, total)` that updates the bar. A `total` of None keeps the previous total.
    """
    if total == 1 or not _may_be_terminal(sys.stderr):
        yield lambda done, total: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from qrun.report.rich_console import stderr_console, stdout_console

    columns = (description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=stderr_console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        stdout_console.bar = bar if stdout_console.is_terminal else None
        try:
            yield lambda done, total: bar.update(task, completed=done, total=total)
        finally:
            stdout_console.bar = None


def track_progress[Item](items: Collection[Item], description: str) -> Iterator[Item]:
    """Yield `items` while showing a progress bar."""
    with show_progress(description, len(items)) as update:
        for done, item in enumerate(items, 1):
            yield item
            update(done, None)
