"""Fast argument conversion uses an undocumented Typer hook, and falls back to Typer without it."""

import numpy as np
import pytest
from typer.core import TyperArgument, TyperOption

from qrun.cli import startup
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_identity_model


class OptionWithoutHook(TyperOption):
    process_value = None


class OptionWithChangedHook(TyperOption):
    def process_value(self, ctx, value, source):
        return value


class OptionWithoutBounds(TyperOption):
    def __init__(self, required, default):
        pass


def test_the_installed_typer_has_the_hook():
    assert startup.has_conversion_hook(TyperOption) and startup.has_conversion_hook(TyperArgument)


@pytest.mark.parametrize("option_class", [OptionWithoutHook, OptionWithChangedHook, OptionWithoutBounds])
def test_an_incompatible_typer_is_detected(option_class):
    assert not startup.has_conversion_hook(option_class)


@pytest.mark.parametrize("supported", [True, False])
def test_arguments_are_parsed_the_same_with_and_without_the_hook(supported, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_FAST_CONVERSION_SUPPORTED", supported)
    if not supported:
        monkeypatch.delattr(startup, "_convert_value")  # Any use of the fast path now fails.
    monkeypatch.chdir(tmp_path)
    save_identity_model("m.onnx", make_value_info("x", "float32", [1, 3]))
    np.save("a.npy", np.float32([[1, 3, 2]]))
    arguments = ("m.onnx", "-i", "*.npy", "--expect", "a.npy", "--backend", "numpy")
    document = run_cli(*arguments, "--top", 2, "--atol", 0.5, "--threads", 1, "--json").json
    assert document["passed"] and document["tolerance"]["atol"] == 0.5
    assert [entry["index"] for entry in document["samples"][0]["outputs"][0]["top"][0]] == [1, 2]
    assert "--threads" in get_cli_error(*arguments, "--threads", 0)
