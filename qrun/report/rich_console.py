"""The Rich consoles behind `qrun.report.console`, which imports this module only when it needs them."""

from typing import TYPE_CHECKING, Any

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress


class _Console(Console):
    bar: Progress | None = None
    """A progress bar on the same terminal, which is hidden while this console prints."""

    def print(self, *objects: object, **options: Any) -> None:
        if self.bar:
            self.bar.stop()
        super().print(*objects, **options)
        if self.bar:
            self.bar.start()

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which is the status for a mismatch.


stdout_console = _Console(markup=False, highlight=False, emoji=False)
stderr_console = _Console(markup=False, highlight=False, emoji=False, stderr=True)
