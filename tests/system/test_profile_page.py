"""The profile page in a real browser."""

from pathlib import Path

from qrun.cli import main
from tests.system.browser import read_title_in_browser

CLICK = """<script>
const table = document.getElementById("nodes");
[...table.tHead.rows[0].cells].find(cell => cell.textContent === "MACs").click();
document.title = [...table.tBodies[0].rows].map(row => row.cells[0].firstChild.data.trim()).join();
</script>"""


def test_a_click_on_a_heading_sorts_by_value(tmp_path):
    page = tmp_path / "profile.html"
    model = Path(__file__).parents[2] / "samples/cnn/model.onnx"
    assert main(["profile", str(model), "--html", str(page), "--repeats", "1"]) == 0
    page.write_text(page.read_text().replace("</body>", f"{CLICK}</body>"))
    order = read_title_in_browser(page).split(",")
    assert order[:5] == ["head", "pointwise", "stem", "depthwise", "classifier"]
