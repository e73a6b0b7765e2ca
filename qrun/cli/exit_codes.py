"""Convert a command's return value, exception or signal to a message and an exit status."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

import typer

from qrun.analysis.error_conversion import convert_to_qrun_error
from qrun.errors import QrunError

EXIT_ERROR = 2
# A shell reports termination by signal N as 128 + N. SIGINT is 2 and SIGPIPE is 13.
_SIGNAL_EXIT_OFFSET = 128
EXIT_INTERRUPTED = _SIGNAL_EXIT_OFFSET + 2
EXIT_PIPE_CLOSED = _SIGNAL_EXIT_OFFSET + 13
# Signals that terminate a process by default. Those that report a crash keep their default action, and so
# does SIGQUIT, which must stop an unresponsive process.
_TERMINATING_SIGNAL_NAMES = (
    "SIGTERM",
    "SIGHUP",
    "SIGBREAK",
    "SIGALRM",
    "SIGVTALRM",
    "SIGPROF",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
    "SIGPOLL",
    "SIGPWR",
    "SIGSTKFLT",
)


class PipeClosedError(Exception):
    """The process that reads stdout has closed the pipe."""


def run_with_error_handling(command: Callable[[], int | None], as_json: bool) -> int:
    """Call `command` and return its exit status. Print an error to stderr, and to stdout if `as_json`."""
    sys.stdout = sys.stdout or io.StringIO()  # It is None if the shell closed it.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():
        _install_signal_handlers()
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except PipeClosedError, BrokenPipeError:
        _discard_stdout()
        return EXIT_PIPE_CLOSED
    except Exception as error:
        if os.environ.get("QRUN_TRACEBACK"):
            raise
        _report_error(_convert_exception(error), as_json)
        return EXIT_ERROR


def _install_signal_handlers() -> None:
    signal_numbers = [getattr(signal, name) for name in _TERMINATING_SIGNAL_NAMES if hasattr(signal, name)]
    if sys.platform == "linux":
        signal_numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    for signal_number in signal_numbers:
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # Under nohup, SIGHUP must stay ignored.
            with contextlib.suppress(OSError):  # QEMU and Valgrind reserve some real-time signals.
                signal.signal(signal_number, _handle_terminating_signal)


def _handle_terminating_signal(signal_number: int, _: FrameType | None) -> None:
    """Raise SystemExit, so that unwinding removes partial output files and stops worker processes."""
    raise SystemExit(_SIGNAL_EXIT_OFFSET + signal_number)


def _convert_exception(error: Exception) -> QrunError:
    """Return `error`, which may be a usage error from Typer, as a cause and a suggested fix."""
    if isinstance(error, typer.TyperException):
        context: typer.Context | None = getattr(error, "ctx", None)
        if "extra argument" in error.message and "inputs" in getattr(context, "params", ()):
            return QrunError(error.message, "Input files go after --inputs.")
        # pydantic, which Typer converts values with, prefixes and words its messages for programmers.
        message = error.format_message().replace("Value error, ", "").replace("Input should be", "it must be")
        return QrunError(message, f"See `{context.command_path if context else 'qrun'} --help`.")
    return convert_to_qrun_error(error)


def _report_error(error: QrunError, as_json: bool) -> None:
    from qrun.report.console import print_error
    from qrun.report.json import print_json

    with contextlib.suppress(OSError):
        print_error(error)
    try:
        if as_json:
            print_json({"error": error.cause, "remedy": error.remedy})
        sys.stdout.flush()
    except OSError:
        _discard_stdout()


def _discard_stdout() -> None:
    """Redirect stdout to the null device, so that flushing it at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
