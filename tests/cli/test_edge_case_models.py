import re

import pytest

from qrun.cli import main
from tests.support.edge_case_models import CASES, RandomSource


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_verify_passes_or_reports_a_clear_error(case, backend, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # With a relative path, `case.pattern` cannot match the test's name.
    case.build(RandomSource(len(backend), case.name)).write(tmp_path / case.group / case.name)
    status = main(["verify", "--exact", "--backend", backend, f"{case.group}/{case.name}"])
    message = "".join(capsys.readouterr())
    assert status == (2 if case.group == "invalid" else 0), message
    assert re.search(case.pattern, message), message
    assert not re.search("internal error", message)
