"""The HTML of `kvfold report`, in a browser."""

import gzip
import json

import pytest

from tests.samples import DATA
from tests.servers import run_kvfold

CAPTURE = DATA / "captures/route-a-hybrid.jsonl.gz"
LINES = list(map(json.loads, gzip.decompress(CAPTURE.read_bytes()).splitlines()))


def numbers(texts):
    return [int(text.replace(",", "")) for text in texts]


def open_report(page, folder, lines, *window):
    log, file = "\n".join(map(json.dumps, lines)), folder / "report.html"
    assert run_kvfold("report", "-", "-o", file, input=log).returncode == 0
    page.open(file.as_uri(), *window)


@pytest.mark.parametrize("window", [(1280, "light"), (360, "dark")], ids=str)
def test_its_figures_are_the_logs_own_totals(page, tmp_path, window):
    open_report(page, tmp_path, LINES, *window)
    queries = [line for line in LINES if line["kind"] == "query"]
    answers = [answer for query in queries for answer in query["observed"].items()]
    hit, total = sum(a["hit_tokens"] for _, a in answers), sum(len(q["tokens"]) for q in queries)
    assert page.texts("h1") == [f"The KV cache hit rate is {hit / total:.1%}"]
    counts = numbers(page.texts("#classes td:nth-child(2)"))
    assert (counts[0], sum(counts)) == (hit, total)
    by_pod = [sum(pod == name for pod, _ in answers) for name in "ab"]
    assert numbers(page.texts("#pods td:nth-child(2)")) == by_pod

    def box(selector):
        return page.value(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    assert box(".large .hit")["width"] / box(".large")["width"] == pytest.approx(hit / total, 0.01)
    plot, dot = box(".plot"), box(".plot circle:last-child")
    height = plot["bottom"] - dot["top"] - dot["height"] / 2
    assert height / plot["height"] == pytest.approx(hit / total, 0.01)
    assert page.value("document.documentElement.scrollWidth") <= window[0]
    assert page.value("performance.getEntriesByType('resource').length") == 0


def test_events_alone_show_no_hit_rate_and_say_why(page, tmp_path):
    open_report(page, tmp_path, [line for line in LINES if line["kind"] != "query"])
    assert page.texts("h1, #curve") == ["What the pods' KV events show"]
    assert "cannot tell the hit rate" in page.texts("#notes li")[0]
    assert len(page.texts("#classes tbody tr")) == 3
