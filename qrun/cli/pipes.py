"""Report a closed pipe as BrokenPipeError on Windows, whose C runtime reports it as EINVAL."""

import errno
import io
import os
import stat
from collections.abc import Buffer
from typing import TextIO


class _PipeWriter(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def wrap_pipe(stream: TextIO) -> TextIO:
    """Return a replacement for `stream` that raises BrokenPipeError, or `stream` if it is not a pipe."""
    if not isinstance(stream, io.TextIOWrapper) or not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        return stream
    return io.TextIOWrapper(
        io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False)),
        stream.encoding,
        stream.errors,
        line_buffering=stream.line_buffering or stream.write_through,
    )
