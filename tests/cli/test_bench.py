"""`corewise bench` on a tiny model. Nothing here depends on how long anything takes."""

import shlex

import pytest

from corewise._measure.bench.llm.perf_events import PerfEvents
from support.server import MODEL, serving


@pytest.fixture
def bench(corewise, tiny_model):
    return lambda *flags: corewise("bench", tiny_model, *flags)


@pytest.mark.usefixtures("llm")  # which leaves the kernels and weights in the cache
def test_a_sweep_measures_what_fits_and_says_why_the_rest_does_not(bench, tmp_path):
    flags = ["--batch", 3, "--context", "64,1k", "--threads", 1, "--repeats", 2, "-o", tmp_path / "r.html"]
    measured, skipped = bench(*flags, "--json").json["results"]
    assert skipped["skipped"] == "It has 1,024 tokens, and the context holds 512."
    timing, usage = measured["timing"], measured["usage"]
    assert (timing["tpot_s"]["count"], timing["prompt_tokens"], timing["output_tokens"]) == (
        6,
        6 * 48,
        6 * 16,
    )
    assert 0 < timing["ttft_s"]["p50"] < timing["e2e_s"]["p50"] < timing["seconds"]
    assert (usage["prefill"]["steps"], usage["decode"]["steps"], usage["decode"]["mean_sequences"]) == (
        2,
        30,
        3,
    )
    in_force = {"threads": 1, "weights": "int4", "prefix_cache": False, "speculate": "off", "max_context": 64}
    assert in_force.items() <= measured["settings"].items()
    assert measured["machine"]["cpu"]
    assert measured["peak_rss_bytes"] > 20e6
    assert measured["cold_start"]["load_s"] > 0
    assert "Roofline" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("route", ["", "/v1/chat/completions"])
def test_our_own_server_is_measured_as_any_other(corewise, llm, monkeypatch, route):
    monkeypatch.setenv("COREWISE_BENCH_API_KEY", "key")
    with serving(llm, keys=["key"]) as served:
        flags = ["--url", served.url + route, "--mix", "200/8", "--concurrency", 2, "--repeats", 2, "--json"]
        (result,) = corewise("bench", *flags).json["results"]
    assert (result["model"]["name"], result["settings"]["ignore_eos"]) == (MODEL, True)
    assert (result["timing"]["failures"], result["timing"]["output_tokens"]) == (0, 4 * 8)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--batch 0", "--batch must be a whole number from 1"),
        ("--batch 1,,2", "--batch must be a whole number"),
        ("--rate nan", "--rate must be a number"),
        ("--context 4kb", "such as 256 or 4k"),
        ("--mix long", "one of long/short"),
        ("--mix 8/8 --context 64", "fixes the context"),
        ("--weights int4,int7", "weights must be one of"),
        ("--threads 1,two", "--threads must be a whole number"),
        ("--seconds 0", "--seconds must be a number above 0"),
        ("--slo ttft=1", "with its unit"),
        ("--slo-percentile 99", "Give --slo too"),
        ("--lockstep", "Give --batch too"),
        ("--tune --rate 1", "neither --batch nor --rate"),
        ("--instances 2 --batch 4", "Use --concurrency"),
        ("--api-key x", "Give both or neither"),
        ("--url http://127.0.0.1 --threads 2", "--threads needs a model here"),
        ("--url 127.0.0.1:8000", "--url must be an address"),
        ("-o results.xlsx", "must end in one of"),
        ("-o nowhere/results.csv", "Cannot write"),
        (
            f"--threads {','.join(map(str, range(1, 200)))} --batch {','.join(map(str, range(1, 99)))}",
            "at most",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(bench, monkeypatch, flags, complaint):
    monkeypatch.setattr(PerfEvents, "__init__", lambda _: pytest.fail("a process was started"))
    assert complaint in bench(*flags.split()).refusal


@pytest.mark.cluster
def test_tuning_prints_a_serve_line_that_was_measured(bench, tiny_model):
    found = bench(
        "--tune", "--threads", 1, "--concurrency", 2, "--context", 32, "--repeats", 1, "--json"
    ).json
    (best,) = found["best"]
    assert all(each["timing"]["output_tokens"] == 2 * 8 for each in found["results"])
    assert {each["asked"].get("max_batch_tokens") for each in found["results"]} == {None, 128, 2048}
    assert shlex.split(found["serve"])[:5] == ["corewise", "serve", str(tiny_model), "--threads", "1"]
    assert found["serve"].endswith(f"--max-batch-sequences {2 // best['asked']['instances']}")


@pytest.mark.cluster
def test_ranks_report_how_many_they_are_and_their_threads(bench):
    (found,) = bench("--ranks", 2, "--threads", 1, "--context", 32, "--repeats", 1, "--json").json["results"]
    assert (found["settings"]["ranks"], found["settings"]["threads"]) == (2, 1)


def test_a_shape_is_measured_with_no_weights_and_one_too_large_is_skipped(corewise, tiny_model, cache_folder):
    before, flags = (
        set(cache_folder.glob("weights/*")),
        ["--random-weights", "--repeats", 1, "--threads", 1, "--json"],
    )
    (result,) = corewise("bench", tiny_model / "config.json", *flags).json["results"]
    assert (result["model"]["random_weights"], result["timing"]["output_tokens"]) == (True, 32)
    assert set(cache_folder.glob("weights/*")) == before
    too_large = corewise("bench", "OPT-1.3b", "--kv-memory", "1000TB", *flags)
    assert (too_large.status, "OPT-1.3b needs 1000 TB of memory" in too_large.out) == (1, True)
    assert "Add --random-weights" in corewise("bench", "opt-1.3b").refusal
