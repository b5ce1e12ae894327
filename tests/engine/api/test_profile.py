import json

import pytest

from corewise import LLM, CorewiseError
from support.models import random_tokens


def test_a_profile_accounts_for_every_step_and_changes_no_token(tiny_model):
    prompt, keywords = random_tokens(100), {"max_tokens": 11, "ignore_eos": True, "seed": 0}
    with LLM(tiny_model, speculate="off", prefix_cache=False, threads=2) as llm:
        with llm.profile() as profile:
            profiled = llm.generate(prompt, **keywords)
            with pytest.raises(CorewiseError, match="already"), llm.profile():
                pass
        assert llm.generate(prompt, **keywords).token_ids == profiled.token_ids
    report = json.loads(json.dumps(profile.as_dict(), allow_nan=False))
    assert [(report[phase]["steps"], report[phase]["tokens"]) for phase in ("prefill", "decode")] == [
        (1, 100),
        (10, 10),
    ]
    assert min(report["limits"].values()) > 0

    def amount(phase, kernel, rate):
        row = report[phase]["kernels"][kernel]
        return round(row[rate] * row["seconds"] * 1e9)

    # The last layer's MLP and the head see only the row that is sampled.
    assert amount("prefill", "matmul 192×64 int5", "gop_per_s") == 2 * 192 * 64 * (100 + 1)
    assert amount("prefill", "attention", "gop_per_s") == 2 * 4 * 64 * sum(range(101))
    assert amount("decode", "matmul 320×64 int6", "gb_per_s") == 10 * (320 * 64 * 6.25 / 8 + 320 * 4)
    assert amount("decode", "attention", "gb_per_s") == 2 * 2 * 2 * (16 + 4) * sum(range(101, 111))
    for phase in (report["prefill"], report["decode"]):
        kernels_s = sum(row["seconds"] for row in phase["kernels"].values())
        assert kernels_s / phase["seconds"] + phase["python_share"] == pytest.approx(1)
        assert 0 < phase["barrier_share"] < 1 - phase["python_share"] < 1
    assert "decode: 10 tokens in 10 steps" in str(profile)
