"""`corewise bench --url`, whole, against a mock server on a virtual clock. So every time is exact."""

import asyncio
import csv
import json
import re
import signal

import numpy as np
import pytest

from support.mock_server import Mock
from support.virtual_time import VirtualTime, connecting_to

URL = "http://127.0.0.1:8000/v1"


@pytest.fixture
def time(monkeypatch):
    time = VirtualTime()
    monkeypatch.setattr(asyncio.events, "new_event_loop", time.new_loop)
    for module in ("load_generator", "targets"):
        monkeypatch.setattr(f"corewise._measure.bench.llm.{module}.perf_counter", lambda: time.now)
    return time


@pytest.fixture
def bench(corewise, time):
    def invoke(mock, *flags, url=URL):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(asyncio, "open_connection", connecting_to(mock.handle))
            return corewise("bench", "--url", url, *flags)

    return invoke


@pytest.fixture
def timing(bench):
    def measure(mock, *flags, **keywords):
        (result,) = bench(mock, "--mix", "40/9", "--json", *flags, **keywords).json["results"]
        return result["timing"]

    return measure


def expected(samples):
    p50, p95, p99 = np.percentile(samples, [50, 95, 99])
    return pytest.approx(
        {"count": len(samples), "mean": np.mean(samples), "p50": p50, "p95": p95, "p99": p99}
    )


@pytest.mark.parametrize(
    ("load", "url", "newline"),
    [
        (["--concurrency", 4, "--repeats", 15], "http://127.0.0.1:8000", "\n"),
        (["--rate", 20, "--repeats", 60], f"{URL}/chat/completions", "\r\n"),
    ],
)
def test_known_delays_give_their_percentiles(timing, load, url, newline):
    random = np.random.RandomState(0)
    ttfts, tpots = random.lognormal(-2, 1, 60), random.uniform(0.01, 0.05, 60)
    found = timing(Mock(ttfts.item, tpots.item, newline=newline), *load, url=url)
    assert found["ttft_s"] == expected(ttfts)
    assert found["tpot_s"] == expected(tpots)
    assert found["e2e_s"] == expected(ttfts + 8 * tpots)
    assert (found["requests"], found["failures"], found["output_tokens"]) == (60, 0, 540)


def test_prompts_are_distinct_and_as_long_as_asked_with_the_template(timing):
    mock = Mock(added_tokens=11)
    assert timing(mock, "--concurrency", 2, "--repeats", 5)["prompt_tokens"] == 10 * 40
    assert len({request["prompt"] for request in mock.requests}) == 10
    assert all(request["ignore_eos"] and request["model"] == "mock" for request in mock.requests)


def test_throughput_is_over_the_whole_run(timing):
    found = timing(Mock(), "--concurrency", 3, "--seconds", 1)
    assert (found["requests"], found["seconds"]) == (3 * 6, pytest.approx(6 * 0.18))
    assert found["output_tokens_per_s"] == pytest.approx(3 * 9 / 0.18)


def test_arrivals_are_poisson_and_do_not_wait_for_answers(timing):
    mock = Mock(slots=1, chunk_tokens=9)
    found = timing(mock, "--rate", 50, "--repeats", 150)
    gaps = np.diff(mock.arrivals)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.2)
    assert found["e2e_s"] == expected(mock.arrivals[0] + 0.18 * np.arange(1, 151) - mock.arrivals)


def test_a_client_that_falls_behind_is_charged_for_it(timing, time):
    def stall_once(number):
        time.now += 5 * (number == 0)  # as if this process had lost its core
        return 0

    found = timing(Mock(ttft_s=stall_once), "--rate", 100, "--repeats", 20)
    assert found["ttft_s"]["p50"] > 4.5


@pytest.mark.parametrize("unknown_fields", [(), ("ignore_eos", "stream_options")])
def test_chunks_are_not_counted_as_tokens(timing, unknown_fields):
    found = timing(Mock(chunk_tokens=4, unknown_fields=unknown_fields), "--concurrency", 1, "--repeats", 2)
    assert (found["output_tokens"], found["tpot_s"]["p50"]) == (18, pytest.approx(0.01))
    assert found["ttft_s"]["p50"] == pytest.approx(0.13)


def test_what_cannot_be_known_is_not_reported(bench, timing):
    assert timing(Mock(chunk_tokens=9), "--concurrency", 1, "--repeats", 1)["tpot_s"] is None
    silent = Mock(stops_after=5, unknown_fields=("ignore_eos", "stream_options"))
    table = bench(silent, "--concurrency", 1, "--repeats", 1).out
    assert "did not count its tokens" in table
    assert "refused ignore_eos" in table
    assert "Tokens/s" not in table


def test_failures_are_counted_with_their_reasons(timing):
    faults = [None, "busy", "busy", "hangs up", "error", "garbage", None]
    found = timing(Mock(fault=faults.__getitem__), "--concurrency", 1, "--repeats", 7)
    assert (found["requests"], found["failures"], found["ttft_s"]["count"]) == (7, 5, 2)
    assert found["requests_per_s"] == pytest.approx(2 / (2 * 0.18 + 3 * 0.1 + 5 * 0.1))  # with the pauses
    reasons = ["2 × HTTP 429: Busy", "hung up", "It broke.", "not in OpenAI's format"]
    assert all(reason in error for reason, error in zip(reasons, found["errors"], strict=True))


def test_no_key_lands_anywhere(bench, tmp_path):
    files = [tmp_path / f"results.{suffix}" for suffix in ("json", "csv", "html")]
    mock = Mock(key="sk-secret", fault=lambda number: "busy" if number else None)
    flags = [
        "--api-key",
        "sk-secret",
        "--concurrency",
        1,
        "--repeats",
        2,
        *(f"--output={file}" for file in files),
    ]
    outcome = bench(mock, *flags, url=f"{URL}?token=query-secret")
    texts = [outcome.out, *(file.read_text() for file in files)]
    assert all("Busy, …" in text or "Busy, \\u2026" in text for text in texts)
    refusal = bench(mock, "--api-key", "wrong-secret", url=f"{URL}?token=query-secret").refusal
    assert "HTTP 401" in refusal
    assert "secret" not in "".join(
        [*texts, outcome.err, refusal, bench(mock, url="http://a:secret@127.0.0.1").refusal]
    )


def test_an_slo_finds_the_most_clients_that_meet_it(bench):
    found = bench(
        Mock(slots=5), "--mix", "40/9", "--repeats", 2, "--slo", "ttft=150ms,tpot=20ms", "--json"
    ).json
    assert [result["workload"]["concurrency"] for result in found["results"]] == [1, 2, 4, 8, 6, 5]
    assert [best["workload"]["concurrency"] for best in found["best"]] == [5]


@pytest.mark.parametrize(("slo", "clients"), [([], "8"), (["--slo", "ttft=150ms"], "4")])
def test_the_report_marks_the_best_row_and_spells_out_its_terms(bench, tmp_path, slo, clients):
    flags = ["--mix", "40/9", "--repeats", 3, "--concurrency", "1,4,8", "-o", file := tmp_path / "r.html"]
    text, page = bench(Mock(slots=6), *flags, *slo).out, file.read_text()
    assert {line.split()[0] for line in text.splitlines() if "<- most throughput" in line} == {clients}
    assert set(re.findall(r'<tr class="best">\s*<td[^>]*>(\d+)', page)) == {clients}
    for report in (text, page):
        assert "TTFT is the time to first token" in report
        assert "TPOT is the time per output token" in report


def test_an_slo_that_nothing_meets_says_so(bench):
    outcome = bench(Mock(), "--mix", "40/9", "--repeats", 1, "--slo", "tpot=5ms", "--slo-percentile", 99)
    assert (outcome.status, outcome.out.count("missed")) == (1, 1)
    assert "TPOT ≤ 5.00 ms at p99" in outcome.out


@pytest.mark.parametrize(("names_file", "stop"), [(True, signal.SIGINT), (False, signal.SIGTERM)])
def test_a_stopped_sweep_goes_on_where_it_was(bench, tmp_path, cache_folder, names_file, stop):
    def interrupt(number):
        if number == 3:
            signal.raise_signal(stop)
        return 0.1

    flags = ["--concurrency", "1,2,3", "--repeats", 1, "--json", *[f"-o{tmp_path}/r.json"] * names_file]
    stopped = bench(Mock(ttft_s=interrupt), *flags)
    assert (stopped.status, "--resume" in stopped.err) == (130, True)
    results = bench(mock := Mock(ttft_s=lambda _: 0.2), *flags, "--resume").json["results"]
    assert [result["timing"]["ttft_s"]["p50"] for result in results] == pytest.approx([0.1, 0.1, 0.2])
    assert len(mock.requests) == 3
    assert not list(cache_folder.glob("bench/*"))


def test_results_are_neither_overwritten_nor_mixed(bench, tmp_path):
    file = tmp_path / "r.json"
    flags = ["--concurrency", 1, "--repeats", 1, "-o", file]
    bench(Mock(), *flags)
    saved = file.read_text()
    assert "Add --resume" in bench(Mock(), *flags).refusal
    assert "another model" in bench(Mock(), "other", *flags, "--resume").refusal
    assert file.read_text() == saved
    for damaged, complaint in [
        (saved.replace('"physical_cores": ', '"physical_cores": 9'), "another machine: its physical_cores"),
        (saved.replace('"failures": 0', '"failures": []'), "damaged at results.0.timing.failures"),
        (saved.replace('"p50": ', '"p50": NaN, "was": '), "damaged at results.0.timing.ttft_s.p50"),
        (saved[:-20], "not valid JSON"),
        ("{}", "not written by"),
    ]:
        file.write_text(damaged)
        assert complaint in bench(Mock(), *flags, "--resume").refusal
        assert file.read_text() == damaged


def test_resuming_does_not_replace_a_file_whose_rows_it_cannot_keep(bench, tmp_path):
    flags = ["--repeats", 1, "-o", file := tmp_path / "r.csv"]
    bench(Mock(), "--concurrency", 1, *flags)
    saved = file.read_text()
    for more in ([], ["--resume"], ["--resume", "-o", tmp_path / "new.json"]):
        assert "no JSON file of its rows" in bench(Mock(), "--concurrency", 2, *flags, *more).refusal
    assert file.read_text() == saved


def test_a_name_stays_text_in_every_file(bench, tmp_path):
    name = '=cmd("<script>x</script>")'
    bench(Mock(), name, "--repeats", 1, *(f"-o{tmp_path}/r.{suffix}" for suffix in ("json", "csv", "html")))
    assert json.loads((tmp_path / "r.json").read_text())["results"][0]["model"]["name"] == name
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [(row["model.name"], row["workload.concurrency"]) for row in rows] == [
        (f"'{name}", clients) for clients in ("1", "4", "16")
    ]
    page = (tmp_path / "r.html").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, "TPOT at p95" in page) == (
        False,
        True,
        True,
    )
