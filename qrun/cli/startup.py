"""Optimizations that reduce a command's start-up time without changing its behavior."""

import annotationlib
import contextlib
import ctypes
import gc
import importlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal, get_args, get_origin

import typer
from typer.core import TyperArgument, TyperOption


def import_without_gc(name: str) -> ModuleType:
    """Import module `name` with garbage collection off, and exclude its objects from later collections.

    The objects that imports create live until the process exits.
    """
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def preload_llvm() -> None:
    """Load llvmlite's shared library on another thread, so that importing llvmlite later finds it loaded.

    `ctypes.CDLL` holds the GIL while the library is relocated and initialized. A call of `dlopen` does not.
    """
    if sys.platform == "win32" or (spec := importlib.util.find_spec("llvmlite")) is None or not spec.origin:
        return
    dlopen = ctypes.CDLL(None).dlopen
    for path in Path(spec.origin).with_name("binding").glob("libllvmlite.*"):
        with contextlib.suppress(RuntimeError):  # The OS cannot start another thread.
            threading.Thread(target=dlopen, args=(bytes(path), os.RTLD_NOW), name="qrun-preload").start()


def has_conversion_hook(parameter_class: type) -> bool:
    """Return whether `parameter_class` has the undocumented members that `enable_fast_conversion` uses."""
    hook = getattr(parameter_class, "process_value", None)
    return (
        callable(hook)
        and _get_parameter_names(hook) == ["self", "ctx", "value"]
        and {"required", "default", "min", "max"} <= set(_get_parameter_names(parameter_class))
    )


def _get_parameter_names(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters)


_FAST_CONVERSION_SUPPORTED = has_conversion_hook(TyperArgument) and has_conversion_hook(TyperOption)


def enable_fast_conversion(parameter: object, annotation: object = None) -> None:
    """Make the Typer `parameter` convert simple, valid values to the type `annotation` without pydantic.

    Typer converts through pydantic, which is as slow to import as NumPy. Typer still converts every other
    value, so it reports every error. If the installed Typer lacks the hook, it converts all values.
    """
    if not _FAST_CONVERSION_SUPPORTED or not isinstance(parameter, TyperArgument | TyperOption):
        return
    convert_with_typer = parameter.process_value

    def process_value(ctx: typer.Context, value: object) -> object:
        if not parameter.required and (value is None or value is parameter.default):
            return value
        try:
            result = _convert_value(value, annotation)
        except TypeError, ValueError:
            return convert_with_typer(ctx, value)
        in_range = parameter.max is None and (
            parameter.min is None or (isinstance(result, int | float) and result >= parameter.min)
        )
        return result if in_range else convert_with_typer(ctx, value)

    vars(parameter)["process_value"] = process_value  # The instance attribute shadows the method.


def _convert_value(value: object, annotation: object) -> object:
    """Return `value` as the type `annotation`. Raise TypeError or ValueError if Typer must convert it."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    is_optional = type_arguments[1:] == (type(None),)
    if origin is Annotated or is_optional:
        return _convert_value(value, type_arguments[0])
    if origin is list and isinstance(value, list | tuple) and value:
        return [_convert_value(item, type_arguments[0]) for item in value]
    if origin is Literal and value in type_arguments:
        return value
    for scalar_type in (str, Path, int, float):
        if annotation is scalar_type and isinstance(value, str):
            return scalar_type(value)
    raise TypeError
