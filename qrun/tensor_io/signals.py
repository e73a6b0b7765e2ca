"""Keep a terminating signal from skipping or interrupting the cleanup of temporary files."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

_TERMINATION_REQUESTS = frozenset(
    getattr(signal, name)
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")
    if hasattr(signal, name)
)


class SignalGuard:
    """A context in which a termination request unwinds the stack before it terminates the process.

    Signals that have a Python handler keep it, and ignored signals stay ignored. Python handles signals
    only in the main thread, so the guard has no effect in another thread.
    """

    def __init__(self) -> None:
        self._previous_handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        self._pending_signals: list[int] = []
        self._is_deferring = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal.valid_signals():
                handler = signal.getsignal(signal_number)
                if callable(handler) or (
                    handler == signal.SIG_DFL and signal_number in _TERMINATION_REQUESTS
                ):
                    self._previous_handlers[signal_number] = handler
                    signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self.defer_signals()
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in self._pending_signals:
            signal.raise_signal(signal_number)

    def defer_signals(self) -> None:
        """Postpone all further signals to the end of the context."""
        self._is_deferring = True

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_deferring:
            self._pending_signals.append(signal_number)
            return
        handler = self._previous_handlers[signal_number]
        try:
            if not callable(handler):
                self._pending_signals.append(signal_number)
                raise SystemExit(128 + signal_number)
            handler(signal_number, frame)
        except BaseException:
            self.defer_signals()  # A closing terminal sends SIGHUP twice, and users repeat Ctrl-C.
            raise
