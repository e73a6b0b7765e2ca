"""The thread pool under concurrent runs, across a fork, and when idle."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import qrun
from tests.support.matmul_model import MODEL, is_matmul_correct


def test_one_session_runs_concurrently_on_many_threads():
    session = qrun.Session(MODEL, threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda rows: is_matmul_correct(session, rows), range(1, 900, 7)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_works_in_parent_and_child_after_a_fork():
    session = qrun.Session(MODEL, threads=2)
    assert is_matmul_correct(session, 900)
    if (child := os.fork()) == 0:
        os._exit(0 if is_matmul_correct(session, 901) and is_matmul_correct(session, 1) else 1)
    assert is_matmul_correct(session, 902)
    assert os.waitpid(child, 0)[1] == 0


def test_idle_workers_stop_using_cpu_time():
    assert is_matmul_correct(qrun.Session(MODEL, threads=2), 900)
    clocks = [
        time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.name == "qrun"
    ]
    assert clocks or len(os.sched_getaffinity(0)) == 1
    for _ in range(200):
        cpu_times = [time.clock_gettime_ns(clock) for clock in clocks]
        time.sleep(0.02)
        if cpu_times == [time.clock_gettime_ns(clock) for clock in clocks]:
            return
    pytest.fail("the idle workers still use CPU time")
