import numpy as np
import pytest

from corewise import CorewiseError
from corewise._stats import format_number, format_seconds, parse_slo, percentiles


@pytest.mark.parametrize("count", [1, 2, 3, 20, 101, 1000])
def test_percentiles_are_numpys(count):
    samples = np.random.default_rng(count).exponential(size=count)
    found = percentiles(samples.tolist())
    assert found.count == count
    assert found.mean == pytest.approx(samples.mean())
    assert [found.p50, found.p95, found.p99] == pytest.approx(np.percentile(samples, [50, 95, 99]))


def test_no_sample_has_no_percentiles():
    assert percentiles([]) is None


@pytest.mark.parametrize("text", ["ttft=2s,tpot=50ms", " TPOT = 0.05 S , ttft=2000ms,", "ttft=2.s,tpot=.05s"])
def test_an_slo_is_read_in_seconds(text):
    assert parse_slo(text) == pytest.approx({"ttft": 2, "tpot": 0.05})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "NAME=TIME"),
        ("ttft", "NAME=TIME"),
        ("itl=5ms", "one of ttft, tpot, e2e"),
        ("ttft=200", "with its unit"),
        ("ttft=0ms", "above zero"),
        ("ttft=-1s", "above zero"),
        ("tpot=nans", "tpot in --slo"),
        ("ttft=1s,ttft=2s", "twice"),
    ],
)
def test_a_bad_slo_is_named(text, complaint):
    with pytest.raises(CorewiseError, match=complaint):
        parse_slo(text)


def test_figures_keep_three_digits():
    assert list(map(format_number, [0, 0.04123, 9.996, 41.23, 4123.4])) == [
        "0",
        "0.0412",
        "10.0",
        "41.2",
        "4,123",
    ]
    assert list(map(format_seconds, [0.00085, 0.0412, 0.99996, 75])) == [
        "850 µs",
        "41.2 ms",
        "1.00 s",
        "75.0 s",
    ]
