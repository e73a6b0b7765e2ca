"""The formats of the call table and of the threads' shared state, which Python and the dispatcher share.

A native function has the signature `function(arguments, begin, end, thread_index)` and processes the work
items in [begin, end). A row of the call table holds the function's address, the address of its argument
descriptors and their count. A descriptor is four integers (constant, a, b, c) that evaluate to
`constant + slots[a] + slots[b] + iteration * slots[c]`. `slots` holds the sizes and addresses of the current
run, so one table serves every input shape. The first two arguments of each call are its number of work items
and its estimated cost in CPU cycles.

One call of the dispatcher executes a `CallRange`. Python handles signals between such calls.
"""

from typing import NamedTuple

MAX_ARGUMENTS = 4096
"""The capacity of the buffers that hold the evaluated arguments of one call."""
ROW_BYTES = 24
DESCRIPTOR_BYTES = 32
CACHE_LINE_BYTES = 128
"""The line size of Apple's CPUs. It also covers the pairs of 64-byte lines that x86 prefetches together."""

# Byte offsets into the state that the threads share. Fields with different writers are on separate cache
# lines, which avoids false sharing.
ACTIVE_OFFSET = 0  # Nonzero while a run is in progress.
COMPLETED_CHUNKS_OFFSET = CACHE_LINE_BYTES  # Counts the chunks of all jobs so far.
JOB_ID_OFFSET = 2 * CACHE_LINE_BYTES
FUNCTION_OFFSET = JOB_ID_OFFSET + 8
FIRST_ITEM_OFFSET = JOB_ID_OFFSET + 16
ITEM_COUNT_OFFSET = JOB_ID_OFFSET + 24
ARGUMENTS_OFFSET = 3 * CACHE_LINE_BYTES
CLAIMS_OFFSET = ARGUMENTS_OFFSET + 8 * MAX_ARGUMENTS  # One cache line per thread, with one slot per chunk.


class CallRange(NamedTuple):
    """The work of one dispatcher call: a range of table rows, executed for a range of loop iterations.

    `first_row` and `stop_row` are addresses in the call table. The work items of each row are split into
    `slice_count` slices, and only slice `slice_index` is executed.
    """

    first_row: int
    stop_row: int
    first_iteration: int
    stop_iteration: int
    slice_index: int = 0
    slice_count: int = 1


DISPATCHER_PARAMETER_COUNT = len(CallRange._fields) + 3
WORKER_PARAMETER_COUNT = 3
