"""The project's configuration agrees with the source tree."""

import ast
import tomllib

import qrun
from tests.conftest import LINUX_ONLY_PATHS, POSIX_ONLY_PATHS
from tests.support.cli_runner import ROOT


def test_the_package_metadata_takes_its_version_from_a_literal():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert config["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "qrun.__version__"}
    module = ast.parse((ROOT / "qrun/__init__.py").read_text("utf-8"))
    assert f"__version__ = {qrun.__version__!r}" in map(ast.unparse, module.body)


def test_the_platform_specific_test_paths_exist():
    paths = LINUX_ONLY_PATHS + POSIX_ONLY_PATHS
    assert [path for path in paths if not (ROOT / "tests" / path).exists()] == []
