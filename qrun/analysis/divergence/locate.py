"""Find the first node at which a device or another runtime diverges from the model, and the cause."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qrun.analysis.divergence.dump_analysis import LocateResult, analyze_dump
from qrun.analysis.divergence.dump_files import DumpSource, open_dump
from qrun.analysis.divergence.replay import Replay
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.errors import InputError
from qrun.float_environment import use_default_float_environment
from qrun.onnx_io.load import ModelSource
from qrun.runtime.input_validation import validate_feeds
from qrun.session import Session

DEFAULT_TIMEOUT_SECONDS = 300.0


@use_default_float_environment
def locate(
    model: Session | ModelSource,
    feeds: Mapping[str, object],
    dump: DumpSource | None = None,
    *,
    runtime: str | None = None,
    runtime_command: str | Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    names: Mapping[str, str] | None = None,
    layout: str = "auto",
    steps: int = 0,
    rtol: float = 1e-3,
    atol: float | None = None,
    on_run: Callable[[int], None] = lambda run_count: None,
) -> LocateResult:
    """Compare `model`, run on `feeds`, with one of `dump`, `runtime` and `runtime_command`.

    `dump` is a directory, an `.npz` file or arrays by name. `names` maps its files to tensors, and `layout`
    is "auto", "model" or "nhwc". `runtime` is "onnxruntime" or "openvino". `runtime_command` contains
    {model}, {inputs} and {outputs}. Each run of a runtime may take `timeout` seconds, and then calls
    `on_run`. Integers may differ by `steps` LSB, and floats by `atol + rtol * |expected|`.

    Raises `QrunError` if the runtime fails, if no node output is compared, or if no tensor differs while a
    model output is not compared and `dump` has a tensor whose name matches nothing.
    """
    if sum(source is not None for source in (dump, runtime, runtime_command)) != 1:
        raise InputError(
            "locate needs exactly one source of tensors to compare with.",
            "Pass one of --dump DIR, --runtime NAME and --runtime-command COMMAND.",
        )
    if layout not in ("auto", "model", "nhwc"):
        raise InputError(f"unknown layout {layout!r}.", "Choose auto, model or nhwc.")
    if dump is None and (names or layout == "nhwc"):
        raise InputError("--map and --layout describe a dump, but a runtime is selected.", "Remove them.")
    for parameter, value in (("steps", steps), ("rtol", rtol), ("atol", atol or 0)):
        if not 0 <= value < math.inf:
            raise InputError(f"the tolerance {parameter} is {value}.", "Give a finite number of 0 or more.")
    session = model if isinstance(model, Session) else Session(model)
    tolerance = DumpTolerance(max_lsb=steps, rtol=rtol, atol=atol)
    valid_feeds: Mapping[str, Any] = validate_feeds(session.graph, feeds)
    with np.errstate(all="ignore"):
        if dump is not None:
            files = open_dump(dump, session.graph, names or {})
            return analyze_dump(Replay(session, valid_feeds, files), files, layout, tolerance)
        from qrun.analysis.divergence.external_runtime import find_installed_runtime, parse_runtime_command
        from qrun.analysis.divergence.runtime_comparison import RuntimeComparison

        external_runtime = (
            parse_runtime_command(runtime_command or "", timeout)
            if runtime is None
            else find_installed_runtime(runtime, session.options.threads, timeout)
        )
        return RuntimeComparison(
            session, valid_feeds, external_runtime, tolerance, on_run
        ).locate_mismatches()
