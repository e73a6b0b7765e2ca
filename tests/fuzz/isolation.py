"""Run a check in a forked process, so that a crash or a hang is a finding."""

import collections
import json
import os
import signal
import traceback
from pathlib import Path

from tests.fuzz.results import Finding

CPU_TIMEOUT_SECONDS = 120
WALL_TIMEOUT_SECONDS = 600  # A deadlock uses no CPU time.


def collect_events(check, case):
    """Yield what `check(case)` yields, then a finding for the exception that it raises, if any."""
    try:
        yield from check(case)
    except Exception as error:
        # One line raises every TracingError, so only its cause distinguishes the defects.
        frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        category = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        yield Finding(category, traceback.format_exc(-8))


def run_child(check, case, descriptor):
    """Write each event as a line of JSON at once, so that a later crash loses none. Never returns."""
    exit_code = 1
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        signal.alarm(WALL_TIMEOUT_SECONDS)
        with open(descriptor, "w") as pipe:
            for event in collect_events(check, case):
                print(json.dumps(event), file=pipe, flush=True)
        exit_code = 0
    finally:
        os._exit(exit_code)


def run_isolated(check, case):
    """Return the first message of each category that `check(case)` finds, and the counters that it yields."""
    read_descriptor, write_descriptor = os.pipe()
    if (process_id := os.fork()) == 0:
        run_child(check, case, write_descriptor)
    os.close(write_descriptor)
    messages = {}
    counters = collections.Counter()
    with open(read_descriptor) as pipe:
        for event in map(json.loads, pipe):
            if isinstance(event, str):
                counters[event] += 1
            else:
                messages.setdefault(*event)
    if exit_code := os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]):
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"
        messages[f"{cause} in {check.__name__}"] = "the process was terminated"
    return messages, counters
