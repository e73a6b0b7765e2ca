"""`qrun cache` shows the cache's files, and deletes only those."""

import os

import pytest

from tests.support.cli_runner import SAMPLES, run_cli


def test_the_command_shows_and_clears_the_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    assert run_cli("cache", "--json").json["entry_count"] == 0
    run_cli(SAMPLES / "cnn" / "model.onnx", "--random", "--threads", 1)
    sizes = [path.stat().st_size for path in (tmp_path / "code").iterdir()]
    (tmp_path / "code" / "notes.txt").write_text("not an entry")
    status = run_cli("cache", "--json").json
    assert status["directory"] == str(tmp_path / "code") and status["is_enabled"]
    assert (status["entry_count"], status["byte_count"]) == (len(sizes), sum(sizes)) != (0, 0)
    assert f"Removed {len(sizes)} file" in run_cli("cache", "--clear").stdout
    assert os.listdir(tmp_path / "code") == ["notes.txt"]


@pytest.mark.skipif(os.name != "posix", reason="uses permission bits")
def test_the_command_explains_why_a_shared_directory_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    (tmp_path / "code").mkdir()
    (tmp_path / "code").chmod(0o777)
    assert not run_cli("cache", "--json").json["is_enabled"]
    assert "other users can write" in run_cli("cache").stderr
