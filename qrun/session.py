"""The `Session` class, which loads, prepares and runs a model."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qrun.cpu_count import count_allowed_cpus, count_usable_cpus
from qrun.errors import InputError, KernelError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph, ValueInfo
from qrun.onnx_io.load import ModelSource, load_hashable_graph
from qrun.passes.pipeline import prepare_graph
from qrun.runtime.direct_call import DirectCall, make_feed_signature
from qrun.runtime.input_validation import explain_dimension_conflict, validate_feeds
from qrun.runtime.operator_support import find_computable_outputs, require_supported_operators
from qrun.runtime.output_pool import copy_if_aliased, get_base_ids
from qrun.runtime.plan import ExecutionOptions, Plan
from qrun.runtime.step import Observer, StepTiming

BACKENDS = ("native", "numpy")
_PLAN_CACHE_SIZE = 8
"""A session caches one plan per combination of input and output names. Most callers use only one."""
_DIRECT_CALL_CACHE_SIZE = 128
"""A signature gets a direct call when two consecutive runs have it. The cache is cleared at this size."""
_MAX_HASHED_BYTES_PER_NODE = 1 << 20
"""With more weights per node, hashing them for the plan cache takes longer than tracing."""


class Session:
    """Runs a model from a path or an `onnx.ModelProto`. A session is thread-safe and picklable.

    Only `arithmetic` affects the results. `backend`, `threads` and `fuse` affect only the speed. `graph` is
    the original graph, and `prepared` is the graph that runs, after the passes.

    `outputs` names the tensors that `run` returns by default, instead of the model's outputs. An unsupported
    operator raises ModelError here if one of `outputs` needs it or, without `outputs`, if every output of the
    model needs one. Otherwise `run` raises it, before any node runs, if a requested tensor needs it.
    """

    @use_default_float_environment
    def __init__(
        self,
        model: ModelSource | Graph,
        backend: str = "native",
        threads: int | None = None,
        arithmetic: str = "exact",
        fuse: bool = True,
        outputs: Sequence[str] | None = None,
    ) -> None:
        if backend not in BACKENDS:
            raise InputError(f"unknown backend {backend!r}.", f"Choose {' or '.join(BACKENDS)}.")
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}.", "Pass 1 or more, or omit it to use all CPUs.")
        graph, content_hash = (model, None) if isinstance(model, Graph) else load_hashable_graph(model)
        self.graph: Graph = graph
        max_hashed_bytes = _MAX_HASHED_BYTES_PER_NODE * len(self.graph.nodes)
        self._get_model_key: Callable[[], object] | None = None
        """Returns a value that determines `graph`, if its compiled plans are to be cached on disk."""
        if content_hash is not None and backend == "native" and content_hash.byte_count <= max_hashed_bytes:
            content_hash.start_hashing()
            self._get_model_key = content_hash.get_digest
        self._outputs = self.graph.outputs
        if outputs is not None:
            outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
            declared = {info.name: info for info in self.graph.outputs}
            self._outputs = tuple(declared.get(name, ValueInfo(name)) for name in outputs)
        if outputs is not None or not find_computable_outputs(self.graph):
            self.validate_outputs()
        self.arithmetic = arithmetic
        self.prepared = prepare_graph(self.graph, arithmetic)
        thread_count = min(threads, count_allowed_cpus()) if threads else count_usable_cpus()
        self.options = ExecutionOptions(backend, thread_count, fuse)
        self._settings = (backend, threads, arithmetic, fuse, outputs)
        self._direct_calls: dict[Hashable, DirectCall | None] = {}
        self._previous_signature: Hashable = None
        self._get_plan = functools.lru_cache(_PLAN_CACHE_SIZE)(
            functools.partial(_create_plan, self.graph, self.prepared, arithmetic, self.options)
        )

    def __reduce__(self) -> tuple[type[Session], tuple[object, ...]]:
        return Session, (self.graph, *self._settings)

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        """The required inputs, which are those without a default value."""
        return self.graph.required_inputs

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """The tensors that `run` returns by default."""
        return self._outputs

    def derive_session(self, rewritten: Graph, rewrite_name: str) -> Session:
        """Return a session that runs `rewritten`, an edited copy of `prepared`, as written.

        `rewrite_name` must determine the edit, because it is part of the key in the plan cache.
        """
        session = Session(rewritten, self.options.backend, self._settings[1], "literal", self.options.fuse)
        if (get_model_key := self._get_model_key) is not None:
            arithmetic = self.arithmetic
            session._get_model_key = lambda: (get_model_key(), arithmetic, rewrite_name)
        return session

    def validate_outputs(self) -> None:
        """Raise ModelError if one of `outputs` needs an unsupported operator."""
        _validate_output_names(self.graph, [info.name for info in self._outputs])

    @use_default_float_environment
    def run(
        self,
        feeds: Mapping[str, object],
        outputs: Sequence[str] | None = None,
        *,
        timings: list[StepTiming] | None = None,
        observer: Observer | None = None,
    ) -> dict[str, Any]:
        """Run the model on `feeds`, and return a dict of results by name, in memory that the caller owns.

        `outputs` names any tensors of the main graph, and defaults to those of the session. A
        result is a NumPy array unless the model declares a sequence, a map or an optional. The values are
        typed `Any`, so that callers need no narrowing.

        One entry per executed step is appended to `timings`. `observer` is called for each node of the
        prepared graph.
        """
        is_plain_run = outputs is None and timings is None and observer is None
        signature = make_feed_signature(feeds) if is_plain_run else None
        if (call := self._direct_calls.get(signature)) is not None and (results := call(feeds)) is not None:
            return results
        if isinstance(outputs, str):
            outputs = [outputs]
        output_names = tuple(info.name for info in self._outputs) if outputs is None else tuple(outputs)
        feeds = validate_feeds(self.graph, feeds)
        plan = self._get_plan(self._get_model_key, frozenset(feeds), output_names)
        try:
            results = plan.run(feeds, timings, observer)
        except KernelError as error:
            raise explain_dimension_conflict(self.graph, feeds, error) from None
        is_repeated = signature is not None and signature == self._previous_signature
        self._previous_signature = signature
        if is_repeated and signature not in self._direct_calls:
            if len(self._direct_calls) >= _DIRECT_CALL_CACHE_SIZE:
                self._direct_calls = {}
            is_unconverted = make_feed_signature(feeds) == signature
            self._direct_calls[signature] = plan.bind_direct_call(feeds) if is_unconverted else None
        shared_ids = get_base_ids(feeds.values())
        return {name: copy_if_aliased(value, shared_ids) for name, value in results.items()}


def _create_plan(
    graph: Graph,
    prepared: Graph,
    arithmetic: str,
    options: ExecutionOptions,
    get_model_key: Callable[[], object] | None,
    input_names: frozenset[str],
    output_names: Sequence[str],
) -> Plan:
    """Plan the computation of `output_names` from `input_names`."""
    _validate_output_names(graph, output_names)
    # The passes treated default values as constants, so they must run again if a feed overrides one.
    if not input_names.isdisjoint(graph.constants):
        constants = {name: value for name, value in graph.constants.items() if name not in input_names}
        prepared = prepare_graph(replace(graph, constants=constants), arithmetic)
    if get_model_key is None:
        return Plan(prepared, input_names, output_names, options)

    def get_cache_key() -> object:
        return get_model_key(), arithmetic, sorted(input_names), output_names

    return Plan(prepared, input_names, output_names, options, get_cache_key)


def _validate_output_names(graph: Graph, output_names: Sequence[str]) -> None:
    """Raise an error if one of `output_names` does not exist, or needs an unsupported operator."""
    for name in output_names:
        if name not in graph.names:
            outputs = ", ".join(repr(info.name) for info in graph.outputs)
            raise InputError(
                f"the model has no tensor {name!r}.", f"Name a node's output, such as {outputs}."
            )
    require_supported_operators(graph, output_names)
