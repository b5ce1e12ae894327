import csv
import io
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from corewise._measure.bench.llm import results
from corewise._measure.bench.llm.report import bench_result
from corewise._measure.bench.llm.search import SLO
from corewise._measure.bench.llm.workloads import RunLength, Workload
from corewise._measure.reports import Axis, Column, Headline, Plot, Report, Series, Table, as_csv


def test_a_table_aligns_numbers_right_under_their_heading():
    columns = [Column("Name", is_number=False), Column("p50", "Latency (ms)"), Column("p99", "Latency (ms)")]
    table = Table("Times", columns, [["a\nb", "1", "10"], ["longer", "22", "1,000"]], ["A note."])
    assert table.as_text().splitlines() == [
        "Times",
        "        Latency (ms)",
        "Name      p50    p99",
        "a b         1     10",
        "longer     22  1,000",
        "A note.",
    ]


@pytest.mark.parametrize(("share", "cell"), [(0.97, "97%"), (1.004, "100%"), (1.13, "113% (!)")])
def test_a_share_of_peak_over_100_percent_is_flagged_and_explained(share, cell):
    rates = dict.fromkeys(("steps", "seconds", "mean_sequences", "tokens_per_s", "gb_per_s", "gop_per_s"), 1)
    decode = results.PhaseMetrics(**rates, bandwidth_share=np.float64(share), compute_share=0.1)
    row = results.Measurement(
        model={"name": "tiny", "url": "here"},
        machine={},
        asked={},
        workload=Workload(8, 8, batch=1),
        effort=RunLength(1, 0),
        measured_at="now",
        timing=results.Timing.of([results.RequestTiming(0, 1, 2, 8, 8, 7)], [], 2),
        usage=results.Utilization(read_gb_per_s=1, int8_gop_per_s=10, prefill=None, decode=decode),
    )
    report = bench_result([row], SLO(), ranked=False).report
    text, page = report.as_text(), report.as_html()
    assert f" {cell}  " in text
    assert {"Over 100%" in text, "Over 100%" in page, f"<mark>{cell}</mark>" in page} == {"!" in cell}
    assert "<-" not in text  # one row has no rival


def test_csv_has_a_column_for_each_leaf_of_any_record():
    rows = list(csv.reader(io.StringIO(as_csv([{"a": None, "b": True}, {"a": {"x": -1.5, "y": 'q,"\n'}}]))))
    assert rows == [["b", "a.x", "a.y"], ["true", "", ""], ["", "-1.5", 'q,"\n']]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\r=1", "＝1"])
def test_no_text_in_csv_is_a_formula(text):
    assert list(csv.reader(io.StringIO(as_csv([{text: text}]), newline=""))) == [[f"'{text}"]] * 2


def test_text_stays_text_all_over_a_page():
    text = '"><img src=x>{{ 7*7 }}'
    plot = Plot(text, Axis(text), Axis(text), [Series(text, [(1, 1)])], text)
    report = Report(
        title=text,
        subtitle=text,
        tables=[Table(text, [Column(text, text)], [[text]], [text], {0: text})],
        findings=[text],
        command=text,
        headlines=[Headline(text, text, text)],
        plots=[plot],
        facts={text: {text: text}},
    )
    page = report.as_html()
    assert page.count("&#34;&gt;&lt;img src=x&gt;{{ 7*7 }}") == page.count("img src") == 24
    assert not re.search(r"https?:|url\(|<script|<link", page)


def test_points_lie_where_the_axes_say():
    points = [(1, 0), (4, 30), (16, 60), (0, 5), (2, math.nan)]  # the last two have no place
    plot = Plot("", Axis("", 2), Axis(""), [Series("", points)])
    assert [scale.ticks for scale in plot.scales] == [[1, 2, 4, 8, 16], [0, 10, 20, 30, 40, 50, 60]]
    page = Report(title="", subtitle="", tables=[], plots=[plot, Plot("", Axis(""), Axis(""), [])]).as_html()
    (svg,) = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", page, re.DOTALL))
    labels = {label.text: label for label in svg.iter("text")}
    wanted = [f"{labels[str(x)].get('x')},{labels[str(y)].get('y')}" for x, y in points[:3]]
    assert svg.find("g/polyline").get("points").split() == wanted


@pytest.mark.parametrize("base", [None, 2, 10])
@pytest.mark.parametrize("values", [[1], [1000], [0.003, 0.0031], [1e-3, 1e7], [7, 224, 4096]])
def test_a_few_ticks_span_any_values(base, values):
    scale, _ = Plot("", Axis("", base), Axis(""), [Series("", [(value, 0) for value in values])]).scales
    assert 2 <= len(scale.ticks) <= 8
    assert all(-1e-9 <= scale.share(value) <= 1 + 1e-9 for value in values)


@pytest.mark.parametrize(
    ("top", "labels"),
    [(60_000, ["0", "10,000", "60,000"]), (3e6, ["0", "500k", "3M"])],
)
def test_long_ticks_are_shortened_to_keep_clear_of_the_title(top, labels):
    _, scale = Plot("", Axis(""), Axis(""), [Series("", [(1, top)])]).scales
    assert [*scale.labels[:2], scale.labels[-1]] == labels
