import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def papers():
    return runpy.run_path(str(ROOT / "benchmarks/papers.py"))


def test_every_finding_has_the_published_winner(papers):
    rows = papers["rows"]()
    assert {row.finding for row in rows} >= set("12345")
    assert [row.claim for row in rows if not row.same_winner] == []


def test_llama2_70b_scales_over_sockets_as_published(papers):
    two, eight = papers["tensor_parallel_tpot_s"]()
    assert (two, eight, two / eight) == pytest.approx((0.2497, 0.0877, 2.85), rel=0.15)


def test_the_docs_hold_the_present_figures(papers):
    assert papers["report"]() in (ROOT / "docs/papers.md").read_text(encoding="utf-8")
