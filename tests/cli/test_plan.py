import json
from dataclasses import replace

import pytest

from corewise._measure.plan import host
from support.saved_files import FIXTURE

SHAPE = ("opt-1.3b", "--prompt-tokens", 128, "--output-tokens", 16)
RIVALS = ("--hardware", "ryzen-9950x", "--hardware", "graviton4", "--hardware", "xeon-6980p")


@pytest.fixture(autouse=True)
def _known_machine(monkeypatch):
    monkeypatch.setattr(host, "_load_cached", lambda _: (host.HostRoofline(5e11, 2e10, 0, 0), "Monday"))
    roomy = replace(host.detect_topology(), memory_bytes=64 << 30, nodes=())
    monkeypatch.setattr(host, "detect_topology", lambda: roomy)


def test_the_answer_comes_first_and_is_called_a_prediction(corewise, tiny_model, llm, forbid_loading):
    forbid_loading()
    arguments = "plan", tiny_model, "--prompt-tokens", 100
    title, answer, *_ = corewise(*arguments).out.splitlines()
    assert title.startswith("Predicted for")
    assert answer.startswith("It fits: ")
    result = corewise(*arguments, "--json").json
    (placement,) = result["plans"][0]["placements"]
    assert (result["predicted"], placement["memory_bytes"]["weights"]) == (True, llm.weight_bytes)


def test_the_cheapest_machine_that_meets_the_targets_is_first(corewise):
    def ranking(*flags):
        result = corewise("plan", *SHAPE, "--users", 4, *RIVALS, *flags, "--json").json
        return [each["hardware"]["name"] for each in result["plans"]]

    prices = "--price", "ryzen-9950x=1", "--price", "graviton4=4", "--price", "xeon-6980p=9"
    assert ranking() == ["xeon-6980p", "graviton4", "ryzen-9950x"]
    assert ranking(*prices) == ["ryzen-9950x", "graviton4", "xeon-6980p"]
    assert ranking(*prices, "--slo", "tpot=8ms") == ["graviton4", "xeon-6980p", "ryzen-9950x"]


def test_targets_alone_rank_this_machine_and_every_preset(corewise):
    outcome = corewise("plan", *SHAPE, "--slo", "ttft=1us")
    assert (outcome.status, outcome.out.count("misses ttft\n")) == (1, 12)
    assert "Nothing meets the targets. The fastest is h100, GPU" in outcome.out
    assert "stands for some other, good engine" in outcome.out


def test_the_flags_for_several_hosts_do_not_crowd_one(corewise, tmp_path):
    (rack := tmp_path / "rack.toml").write_text('base = "xeon-8563c"\nhosts = 4')
    arguments = "plan", *SHAPE, "--users", 64, "--hardware", rack
    (plan,) = corewise(*arguments, "--json").json["plans"]
    found = {each["name"]: (" ".join(each["flags"]), each["servers"]) for each in plan["placements"]}
    assert found["CPU, 2 ranks"] == ("--ranks 2", 1)
    assert found["CPU, 8 ranks"] == ("--ranks 8 --nodes HOSTS", 1)
    assert found["CPU, 8 instances"] == ("--instances 2", 4)
    assert "4, one on each host" in corewise(*arguments).out


def test_a_saved_file_is_planned_in_its_own_format(corewise):
    arguments = "plan", FIXTURE, "--prompt-tokens", 8, "--output-tokens", 8
    assert "It fits: " in corewise(*arguments).out
    assert "cannot run as fp32" in corewise(*arguments, "--weights", "fp32").refusal


def test_a_model_that_does_not_fit_is_an_answer_and_not_a_mistake(corewise):
    arguments = "plan", "opt-30b", "--weights", "fp32", "--hardware", "ryzen-9950x"
    outcome = corewise(*arguments)
    assert (outcome.status, outcome.err) == (1, "")
    assert "It does not fit. opt-30b needs" in outcome.out
    (plan,) = json.loads(corewise(*arguments, "--json").out)["plans"]
    assert (plan["recommended"], plan["placements"][0]["fits"]) == (None, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--users", 0], "--users must be a whole number from 1 to 1,024"),
        (["--prompt-tokens", 2048], "2,176 tokens, but opt-1.3b holds 2,048"),
        (["--users", 1024, "--max-batch-tokens", 1], "Plan for fewer users"),
        (["--hardware", "z80"], "neither a file nor a preset"),
        (["--hardware", "absent.toml"], "Cannot read absent.toml"),
        (["--hardware", "a100", "--hardware", "A100"], "Two machines are called a100"),
        (["--hardware", "a100", "--measure"], "--measure is for this machine"),
        (["--price", "a100=3"], "must be one of here"),
        (["--price", "here"], "NAME=NUMBER"),
        (["--price", "here=nan"], "The price of here must be"),
        (["--slo", "ttft=2"], "with its unit"),
        (["--kv", "int2"], "kv must be one of"),
    ],
)
def test_a_mistake_is_one_line(corewise, flags, message):
    assert message in corewise("plan", "opt-1.3b", *flags).refusal


def test_a_split_with_a_gpu_is_set_beside_the_cpu_alone(corewise, tmp_path):
    def placements(layers, size="8 GB"):
        gpu = f'size = "{size}"\nbandwidth = "450 GB/s"\nbf16 = "100 TFLOPS"\nint8 = "50 TOP/s"\n'
        link = 'link = { bandwidth = "32 GB/s", latency = "10 us" }'
        (path := tmp_path / "desktop.toml").write_text(f'base = "ryzen-9950x"\n[gpu]\n{gpu}{link}')
        result = corewise("plan", "llama3-8b", "--hardware", path, "--gpu-layers", layers, "--json").json
        return result["plans"][0]["placements"]

    (cpu, half), (_, most) = placements(16), placements("auto")
    assert (half["flags"], most["flags"], half["runs_in_corewise"]) == (
        ["--gpu-layers", "16"],
        ["--gpu-layers", "32"],
        True,
    )
    assert (
        1.2
        < cpu["tpot_s"]["p50"] / half["tpot_s"]["p50"]
        < 2
        < cpu["tpot_s"]["p50"] / most["tpot_s"]["p50"]
        < 11
    )
    assert 1.6 < cpu["ttft_s"]["p50"] / half["ttft_s"]["p50"] < 2.2
    assert 4 < int(placements("auto", "2 GB")[1]["flags"][1]) < 16
    assert "Lower gpu_layers" in placements(32, "2 GB")[1]["reason"]
    assert "needs hardware with a GPU" in corewise("plan", *SHAPE, *RIVALS, "--gpu-layers", 4).refusal
