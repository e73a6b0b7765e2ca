"""The command line. Each command's module validates its arguments, calls `analysis` and prints via `report`.

The module `qrun.cli.NAME` of an entry in `COMMANDS` is imported only when that command runs. It defines:

- `run_command`, a Typer function that returns the exit status: 0 or None on success, 1 on a mismatch.
  A `QrunError` becomes a message and status 2. A parameter whose type is a dataclass, such as those of
  `qrun.cli.options`, expands to that class's fields. A list option takes several values after one flag.
- `EXAMPLES`, the command lines that end its help text.
"""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "run": "Run a model and print its outputs. `qrun MODEL` is short for this.",
    "verify": "Check ONNX test directories against their expected outputs.",
    "profile": "Show time, MACs and memory per node and per operator.",
    "inspect": "Show inputs, outputs, quantization, hazards and unsupported nodes.",
    "compare": "Rank quantizers by output error; keep the worst in float.",
    "eval": "Measure accuracy, perplexity or embedding quality, with size and latency.",
    "repair": "Rewrite a quantized model so that it is accurate and still quantized.",
    "generate": "Stream text from a decoder language model.",
    "locate": "Find the first mismatch in a device's dump, and its cause.",
    "vectors": "Export each quantized layer's golden vectors for a test bench.",
    "cache": "Show or clear the cache of compiled code.",
}
# Loading and tracing allocate many long-lived objects, which frequent collections would only scan again.
_GC_ALLOCATION_THRESHOLD = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    from qrun.cli.app import build_app
    from qrun.cli.exit_codes import run_with_error_handling

    args = list(sys.argv[1:] if arguments is None else arguments)
    return run_with_error_handling(
        lambda: build_app(COMMANDS).main(args, "qrun", standalone_mode=False), "--json" in args
    )


def run_as_program() -> int:
    """Call `main` as the process entry point, with less garbage collection and no teardown at exit."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    if sys.platform == "win32":
        from qrun.cli.pipes import wrap_pipe

        sys.stdout = wrap_pipe(sys.stdout)
        sys.stderr = wrap_pipe(sys.stderr)
    status = None

    @atexit.register  # It runs after every handler that the command registers.
    def exit_without_teardown() -> None:
        """Skip unloading the modules, which takes 3% of a short run. `main` has flushed its output."""
        if status == 0:
            os._exit(0)

    status = main()
    gc.freeze()
    return status
