"""Convert any exception to a QrunError, which has a cause and a suggested fix."""

from qrun.errors import QrunError


def convert_to_qrun_error(error: Exception) -> QrunError:
    """Return `error` as a QrunError. An unexpected exception type is reported as an internal error."""
    match error:
        case QrunError():
            return error
        case MemoryError():
            return QrunError(f"out of memory. {error}".strip(), "Use a smaller input, or more memory.")
        case OSError():
            subject = f"cannot use {error.filename}" if error.filename else "cannot read or write"
            return QrunError(
                f"{subject}: {error.strerror or error}.",
                "Check the path, its permissions and the free space.",
            )
    return QrunError(
        f"internal error: {type(error).__name__}: {error}",
        "This is a bug in qrun. Set QRUN_TRACEBACK=1 to print the traceback.",
    )
