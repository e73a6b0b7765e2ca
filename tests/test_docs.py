"""The commands that the manual prints on files in samples/ run as printed."""

import re
import shlex
import shutil

import pytest

from tests.support.cli_runner import ROOT, SAMPLES, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TIMING_PATTERN = re.compile(r"\bprofile\b|--timings")


def parse_commands(page):
    """Yield the arguments of each `qrun` command in `page`, and the output lines of its `console` block."""
    for language, block in re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        block = block.replace("\\\n", " ")
        entries = re.split(r"^\$ ", block, flags=re.M)[1:] if language == "console" else block.splitlines()
        for entry in filter(None, entries):
            line, *expected_lines = entry.splitlines()
            for part in line.split("&&"):
                arguments = shlex.split(re.split(r" [|>] ", part)[0], comments=True)
                if arguments[:1] == ["qrun"]:
                    yield (
                        arguments[1:],
                        [] if " | " in part or _TIMING_PATTERN.search(part) else expected_lines,
                    )


def runs_on_samples(arguments):
    models = [argument for argument in arguments if argument.endswith(".onnx")]
    return any(argument.startswith("samples") for argument in (models[:1] or arguments))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(runs_on_samples(arguments) for arguments, _ in parse_commands(page))],
    ids=lambda page: page.name,
)
def test_commands_run_as_printed(page, tmp_path, monkeypatch):
    """Require the documented output, in which `...` matches any text, or exit status 0 if there is none."""
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for arguments, expected_lines in parse_commands(page):
        if not runs_on_samples(arguments):
            continue
        result = run_cli(*arguments)
        assert result.status == 0 or expected_lines, (arguments, result)
        printed = " ".join((result.stdout + result.stderr).split())
        for line in expected_lines:
            assert all(" ".join(part.split()) in printed for part in line.split("...")), (
                arguments,
                line,
                result,
            )
