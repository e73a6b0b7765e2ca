"""The comparison page in a real browser."""

import json
from urllib.parse import unquote

import qrun
from qrun.report.compare_html import render_comparison_page
from tests.analysis.sensitivity.models import (
    make_cnn,
    make_feeds,
    quantize_model,
    rename_all,
    scale_initializer,
)
from tests.system.browser import read_title_in_browser

MARKUP_NAME_TEMPLATE = '</title></svg><img src=x onerror="document.body.remove()">{}'
PROBE_SCRIPT = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const card = all("svg.histogram")[0], range = box(card.querySelector(".covered"));
const seen = {
  images: all("img").length,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  first: all("#ranking td.name")[0].textContent,
  dots: all("#depth circle").length,
  lowest: all("#depth circle").sort((a, b) => box(b).y - box(a).y)[0].textContent,
  clipped: [...card.querySelectorAll(".outside")].map(bar => box(bar).left >= range.right - 1),
};
all("#ranking th").find(cell => cell.textContent === "Effect").click();
seen.last = all("#ranking td.name").at(-1).textContent;
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""


def test_the_charts_show_the_dominant_quantizer_and_names_stay_text(tmp_path):
    model, names = rename_all(make_cnn(), MARKUP_NAME_TEMPLATE)
    quantized_model = scale_initializer(quantize_model(make_cnn(), "qdq"), "clip_out_scale", 0.1)
    result = qrun.compare(
        model, quantized_model, {names["x"]: make_feeds(model)["x"]}, keep_float=1, backend="numpy"
    )
    page = tmp_path / "page.html"
    page.write_text(
        render_comparison_page(result, tmp_path / "a.onnx", tmp_path / "b.onnx").replace(
            "</body>", f"{PROBE_SCRIPT}</body>"
        )
    )
    observed = json.loads(unquote(read_title_in_browser(page)))
    dominant_tensor = names["clip_out"]
    assert (observed["images"], observed["fetched"], observed["overflows"]) == (0, 0, False)
    assert (observed["first"], observed["last"], observed["dots"]) == (
        dominant_tensor,
        dominant_tensor,
        len(result.quantizers),
    )
    assert observed["lowest"].startswith(f"1. {dominant_tensor}")
    assert observed["clipped"] and all(observed["clipped"])
