"""The code cache key depends on every source directory that generates code."""

import pytest

from qrun.jit import code_cache

SOURCE_DIRECTORIES = ("jit", "numerics", "kernels", "compiler", "runtime", "passes", "onnx_io", "graph")


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name in SOURCE_DIRECTORIES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "module.py").write_text("old")
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "jit" / "code_cache.py"))
    return tmp_path


@pytest.mark.parametrize("name", SOURCE_DIRECTORIES)
def test_an_edit_changes_the_hash(package, name):
    old_hash = code_cache._compute_source_hash.__wrapped__()
    (package / name / "module.py").write_text("new")
    assert code_cache._compute_source_hash.__wrapped__() != old_hash


def test_a_package_without_source_files_raises(package):
    for path in list(package.rglob("*.py")):
        path.rename(path.with_suffix(".pyc"))
    with pytest.raises(FileNotFoundError) as raised:
        code_cache._compute_source_hash.__wrapped__()
    assert raised.value.filename == str(package)
