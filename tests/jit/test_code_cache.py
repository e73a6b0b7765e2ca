"""The files of the on-disk cache: concurrent writers, corruption, permissions and eviction."""

import os
import subprocess
import sys

from qrun.jit import code_cache


def start_verify_process(cache_directory):
    command = [sys.executable, "-m", "qrun", "verify", "--exact", "tests/cases/qlinearconv_image_stem"]
    return subprocess.Popen(
        command, env={**os.environ, "QRUN_CACHE_DIR": str(cache_directory)}, stdout=subprocess.DEVNULL
    )


def test_the_code_cache_survives_concurrent_writers_and_corrupt_entries(tmp_path):
    assert [process.wait() for process in [start_verify_process(tmp_path) for _ in range(2)]] == [0, 0]
    entries = {path: path.read_bytes() for path in sorted((tmp_path / "code").iterdir())}
    assert len(entries) > 2 and (tmp_path / "code").stat().st_mode & 0o077 == 0
    first, second, *remaining = entries
    first.write_bytes(entries[second])
    second.write_bytes(b"")
    for path in remaining:
        path.write_bytes(entries[path][:200] + b"\xcc" * (len(entries[path]) - 200))
    corrupted = {path: path.read_bytes() for path in entries}
    assert start_verify_process(tmp_path).wait() == 0
    assert all(path.read_bytes() != content for path, content in corrupted.items())
    # Machine code is rebuilt identically. The graph and the plan can have different pickles.
    assert sum(path.read_bytes() != original for path, original in entries.items()) <= 2


def test_a_run_succeeds_if_the_cache_directory_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    assert start_verify_process(tmp_path / "file").wait() == 0


def test_a_cache_directory_writable_by_other_users_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    code_cache.write_entry("name", b"code")
    assert code_cache.read_entry("name") == b"code"
    (tmp_path / "code").chmod(0o777)
    assert code_cache.read_entry("name") is None


def test_the_code_cache_evicts_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code_cache, "MAX_BYTES", 2500)
    monkeypatch.setattr(code_cache, "_bytes_until_eviction", 0)
    for index in range(6):
        code_cache.write_entry(str(index), bytes(1000))
        os.utime(max((tmp_path / "code").iterdir(), key=os.path.getmtime), (index, index))
    assert [index for index in range(6) if code_cache.read_entry(str(index))] == [3, 4, 5]


def test_a_file_reveals_neither_the_name_nor_the_content_of_its_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    keystreams = []
    for content in (bytes(64), bytes(65)):
        code_cache.write_entry("secret", content)
        assert code_cache.read_entry("secret") == content
        (path,) = (tmp_path / "code").iterdir()
        assert "secret" not in path.name
        keystreams.append(path.read_bytes()[32:96])
    assert len({bytes(64), *keystreams}) == 3
