"""Compilation of LLVM IR text to a callable address, with caches in memory and on disk."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from qrun.float_environment import use_default_float_environment
from qrun.jit import code_cache
from qrun.jit.isa import Isa

ENTRY_SYMBOL = "entry_point"
_FUNCTION_CACHE_SIZE = 2048
"""Bounds the memory that loaded code takes in a process that runs many models."""
_SWITCH_INTERVAL_SECONDS = 1e-4
"""The compiler thread needs the GIL between its calls of LLVM, and would wait 5 ms for it by default."""
_lock = threading.Lock()
_loaded_functions: OrderedDict[str, NativeFunction] = OrderedDict()
_library_ids = itertools.count()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class NativeFunction(NamedTuple):
    """The loaded code cache entry `entry_name`. `address` is valid as long as `library` is referenced."""

    address: int
    library: llvm.ResourceTracker
    entry_name: str


def load_function(isa: Isa, key: str, emit: Callable[[], str]) -> NativeFunction:
    """Return the native function for `key`, and compile it if neither cache has it.

    `emit` returns the LLVM IR, and is called only on a cache miss. `isa` and `key` must determine that IR.
    """
    return load_functions(isa, {key: emit})[key]


def load_functions(isa: Isa, emitters: Mapping[str, Callable[[], str]]) -> dict[str, NativeFunction]:
    """Return `load_function` of each key and emitter in `emitters`."""
    target = describe_target(isa)
    names = {key: code_cache.make_entry_name(target, key) for key in emitters}
    with _lock:
        functions = {key: function for key, name in names.items() if (function := _load_entry(name))}
        missing = {key: emit for key, emit in emitters.items() if key not in functions}
        for key, object_code in _compile_functions(isa, missing).items():
            code_cache.write_entry(names[key], object_code)
            functions[key] = _link_function(names[key], object_code)
    return functions


def load_cached_function(entry_name: str) -> NativeFunction | None:
    """Return the function `entry_name`, or None if neither cache has it."""
    with _lock:
        return _load_entry(entry_name)


@functools.cache
def describe_target(isa: Isa) -> str:
    """Return the part of a cache key that identifies `isa`, the platform and the version of LLVM."""
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {llvm.get_process_triple()} {isa}"


def _load_entry(entry_name: str) -> NativeFunction | None:
    if entry_name in _loaded_functions:
        return _loaded_functions[entry_name]
    object_code = code_cache.read_entry(entry_name)
    return None if object_code is None else _link_function(entry_name, object_code)


def _link_function(entry_name: str, object_code: bytes) -> NativeFunction:
    builder = (
        llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(ENTRY_SYMBOL)
    )
    library = builder.link(_get_linker(), f"qrun{next(_library_ids)}")
    function = _loaded_functions[entry_name] = NativeFunction(library[ENTRY_SYMBOL], library, entry_name)
    if len(_loaded_functions) > _FUNCTION_CACHE_SIZE:
        _loaded_functions.popitem(last=False)
    return function


def _compile_functions(isa: Isa, emitters: Mapping[str, Callable[[], str]]) -> dict[str, bytes]:
    """Return the object code for each of `emitters`.

    LLVM runs without the GIL, so a second thread compiles each function while this one emits the next.
    llvmlite serializes its calls, so more threads would gain nothing.
    """
    if len(emitters) < 2:
        return {key: _compile_module(isa, emit()) for key, emit in emitters.items()}
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(1, "qrun-compiler")
    try:
        executor.submit(_get_target_machine, isa)
    except RuntimeError:  # The OS cannot start another thread, or the interpreter is shutting down.
        return {key: _compile_module(isa, emit()) for key, emit in emitters.items()}
    try:
        with _shorten_switch_interval():
            futures = {key: executor.submit(_compile_module, isa, emit()) for key, emit in emitters.items()}
        return {key: future.result() for key, future in futures.items()}
    finally:
        executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous_interval)


@use_default_float_environment  # LLVM folds some constants with the host's arithmetic.
def _compile_module(isa: Isa, ir_text: str) -> bytes:
    return _get_target_machine(isa).emit_object(optimize_module(isa, ir_text))


def optimize_module(isa: Isa, ir_text: str) -> llvm.ModuleRef:
    """Parse and optimize `ir_text`. The emitters vectorize and unroll, so a few cheap passes are enough."""
    machine = _get_target_machine(isa)
    module = llvm.parse_assembly(ir_text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def _get_native_target() -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


@functools.cache
def _get_target_machine(isa: Isa) -> llvm.TargetMachine:
    features = ",".join(f"+{feature}" for feature in isa.features)
    # RuntimeDyld may place a function's constants more than 2 GiB from its code, beyond a relative address.
    relocation, code_model = ("static", "large") if sys.platform == "win32" else ("pic", "small")
    return _get_native_target().create_target_machine(
        features=features, opt=2, reloc=relocation, codemodel=code_model
    )


@functools.cache
def _get_linker() -> llvm.LLJIT:
    _get_native_target()
    # llvmlite has no JITLink on Windows, where it links with RuntimeDyld.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)
