"""A launch calls the subroutines in its argument record, and its code does not depend on them."""

import numpy as np
from numpy.testing import assert_array_equal

from qrun.compiler.codegen.launch import Launch, Subroutine
from qrun.compiler.codegen.launch_compiler import list_functions
from qrun.compiler.ir.layout import Address, Buffer
from qrun.compiler.ir.traced_tensor import Trace
from qrun.compiler.scheduling.scheduler import ScheduledLaunch
from qrun.jit.isa import select_isa
from qrun.jit.thread_pool import get_thread_pool
from qrun.runtime.native.program_builder import build_program


def emit_test_loop(fn, arguments, begin, end):
    call, addend = arguments
    with fn.for_range(begin, end) as index:
        call(index, index + addend)


def emit_test_store(fn, arguments, index, value):
    fn.store(arguments[0], value, offset=index * 8)


def emit_test_scaling(fn, arguments, index, value):
    factor, call, addend = arguments
    call(index, value * factor + addend)


def test_launches_share_code_and_call_their_own_nested_subroutines():
    results = np.zeros((2, 5), np.int64)
    first, second = (Subroutine(emit_test_store, (Address(Buffer("constant", array=x)),)) for x in results)
    callees = [first, Subroutine(emit_test_scaling, (3, second, 7))]
    launches = [Launch(emit_test_loop, 5, 1, (callee, 10)) for callee in callees]
    isa = select_isa()
    trace = Trace(isa, 1, {})
    program = build_program(trace, [ScheduledLaunch(launch, None, ()) for launch in launches])
    binding = program.bind_shapes(trace.shape_env.values)
    program.run_launches(get_thread_pool(isa, 1), binding, binding.slots.copy(), 0, None)
    assert_array_equal(results, [np.arange(10, 15), np.arange(10, 15) * 3 + 7])
    assert program.image.functions[0] == program.image.functions[1]
    assert [len(list_functions(launch)) for launch in launches] == [2, 3]
