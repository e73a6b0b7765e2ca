"""The on-disk cache of a plan's compiled regions, with which a new process runs without tracing.

An entry refers to steps by index, to machine code by its entry in the code cache, and to constants by name.
Packed weights are stored as the calls of `get_cached_transform` that produce them, which a load replays.
"""

import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrun.graph.ir import Node, Value
from qrun.jit import code_cache
from qrun.jit.llvm_backend import NativeFunction, load_cached_function
from qrun.memory.array_references import Call, NotCacheableError, Reference, ReferencePickler, load_object
from qrun.memory.constant_cache import TransformCall, get_cached_transform
from qrun.numerics.tensor_like import Array
from qrun.runtime.native.program import Program
from qrun.runtime.native.region import Region, SizeHistory
from qrun.runtime.step import Step

_MAX_STORED_VARIANTS = 4
"""The variants per region that an entry keeps, such as those for a prompt and for one token."""
_ADDRESS_RANGE = (1 << 22, 1 << 57)
"""A 64-bit constant in this range may be an address, which would be invalid in another process."""


class _StoredRegion(NamedTuple):
    """The pickles of a region's fields, and of its program, which is loaded only once its guards pass."""

    fields: bytes
    program: bytes


class _EvictedCodeError(Exception):
    """The code cache no longer has a function that a program calls."""


class PlanCache:
    """The entry `entry_name`, for the plan that runs `steps` on `constants`."""

    def __init__(self, entry_name: str, steps: Sequence[Step], constants: Mapping[str, Value]) -> None:
        self._entry_name = entry_name
        self._steps = steps
        self._constants = constants
        self._stored_by_start: dict[int, list[_StoredRegion]] = {}
        self.is_modified = False

    def read_regions(self) -> tuple[dict[int, list[Region]], SizeHistory]:
        """Return the stored variants for each start step, and the size history of their traces."""
        if (entry := code_cache.read_entry(self._entry_name)) is None:
            return {}, {}
        self._stored_by_start, size_history = pickle.loads(entry)
        regions_by_start = {
            start: [
                Region(
                    **self._load_object(stored.fields),
                    get_program=functools.cache(functools.partial(self._load_program, stored.program)),
                )
                for stored in variants
            ]
            for start, variants in self._stored_by_start.items()
        }
        return regions_by_start, size_history

    def add_region(self, start: int, region: Region, transforms: Sequence[TransformCall]) -> None:
        """Add `region`, whose trace requested `transforms`, unless the entry would have to hold weights."""
        fields = {
            field.name: getattr(region, field.name) for field in dataclasses.fields(region) if field.init
        }
        program = fields.pop("get_program")()
        steps = self._steps[start : region.stop_index]
        pickles = [
            _RegionPickler(steps, start, self._constants, transforms).dump_object(value)
            for value in (fields, program.image)
        ]
        if pickles[0] is not None and pickles[1] is not None:
            variants = self._stored_by_start.get(start, [])[: _MAX_STORED_VARIANTS - 1]
            self._stored_by_start[start] = [_StoredRegion(pickles[0], pickles[1]), *variants]
            self.is_modified = True

    def write_regions(self, size_history: SizeHistory) -> None:
        self.is_modified = False
        content = pickle.dumps((self._stored_by_start.copy(), size_history.copy()))
        code_cache.write_entry(self._entry_name, content)

    def _load_program(self, content: bytes) -> Program | None:
        try:
            return Program(self._load_object(content))
        except _EvictedCodeError:
            return None

    def _load_object(self, content: bytes) -> Any:
        return load_object(content, self._resolve_reference)

    def _resolve_reference(self, kind: str, key: Any) -> object:
        if kind == "constant":
            return self._constants[key]
        return self._steps[key] if kind == "step" else self._steps[key].node


class _RegionPickler(ReferencePickler):
    """Pickles a part of the region that consists of `steps`, the first of which has the index `start`."""

    def __init__(
        self,
        steps: Sequence[Step],
        start: int,
        constants: Mapping[str, Value],
        transforms: Sequence[TransformCall],
    ) -> None:
        names = dict.fromkeys(name for step in steps for name in step.node.reads)
        arrays = {name: value for name in names if isinstance(value := constants.get(name), np.ndarray)}
        sources = [(array, Reference("constant", name)) for name, array in arrays.items()]
        super().__init__(
            [*sources, *_list_transformed_arrays(transforms)], sum(x.nbytes for x in arrays.values())
        )
        self._step_keys: dict[int, tuple[str, int]] = {}
        for index, step in enumerate(steps, start):
            self._step_keys[id(step)] = "step", index
            self._step_keys[id(step.node)] = "node", index

    def persistent_id(self, value: object) -> object:
        if type(value) in (Step, Node):
            if id(value) not in self._step_keys:
                raise NotCacheableError("a region refers to a node of a subgraph")
            return self._step_keys[id(value)]
        return super().persistent_id(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, NativeFunction):
            return _load_function, (value.entry_name,)
        return super().reducer_override(value)

    def reduce_by_value(self, array: Array) -> Call:
        call = super().reduce_by_value(array)
        is_int64 = array.dtype.kind in "iu" and array.itemsize == 8
        if is_int64 and np.any((array >= _ADDRESS_RANGE[0]) & (array < _ADDRESS_RANGE[1])):
            raise NotCacheableError("a constant may hold an address")
        return call


def _list_transformed_arrays(transforms: Sequence[TransformCall]) -> Iterator[tuple[Array, Call]]:
    """Yield each array that one of `transforms` returned, with the call that returns it again."""
    for function, arrays, options, result in transforms:
        call = Call(_replay_transform, function, arrays, options)
        if isinstance(result, np.ndarray):
            # A function may return an operand unchanged, which must not become its own source.
            if not any(np.may_share_memory(result, x) for x in arrays if isinstance(x, np.ndarray)):
                yield result, call
        elif isinstance(result, tuple):
            for index, item in enumerate(result):
                if isinstance(item, np.ndarray):
                    yield item, Call(operator.getitem, call, index)


def _replay_transform(
    function: Callable[..., object], arrays: Sequence[object], options: Mapping[str, Hashable]
) -> object:
    return get_cached_transform(function, *arrays, **options)


def _load_function(entry_name: str) -> NativeFunction:
    if (function := load_cached_function(entry_name)) is None:
        raise _EvictedCodeError
    return function
