"""The sampling kernel against a plain, sorting implementation of the same rules."""

import numpy as np
import pytest

from corewise._engine.request_options import SamplingParams
from corewise._engine.sampling import Sampler, SampleRequest, SamplerState
from corewise._kernels import NO_TOKEN
from corewise._runtime.cpu import host_isas
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology
from support.qemu import QemuTeam

VOCAB = 1003
ROWS = 500


def draw(team, logits, draws):
    rows = np.zeros((1, 1024), np.float32)
    rows[0, :VOCAB] = logits
    sampler = Sampler(rows, VOCAB, ROWS, team)
    tokens = []
    for start in range(0, len(draws), ROWS):
        sampler.fill(draws[start : start + ROWS])
        team.run(Program([sampler.call]))
        tokens += sampler.tokens()
    assert np.array_equal(rows[0, :VOCAB], logits, equal_nan=True)
    return tokens


def distribution(logits, sampling):
    order = np.argsort(-logits)[: sampling.top_k or None]
    gaps = logits[order].astype(np.float64) - logits.max()
    odds = np.exp(gaps / sampling.temperature)
    cut = np.exp(gaps) if sampling.temperature_last else odds
    kept = (np.cumsum(cut) - cut < sampling.top_p * cut.sum()) & (cut >= sampling.min_p)
    result = np.zeros(len(logits))
    result[order[kept]] = odds[kept] / odds[kept].sum()
    return result


@pytest.fixture
def logits():
    return (
        np.random.default_rng(3).standard_normal(VOCAB, np.float32) * 2 - 9
    )  # all below the padding's zeros


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(temperature=1.0, top_p=1.0, top_k=0),
        SamplingParams(temperature=0.7, top_p=0.9, top_k=50),
        SamplingParams(temperature=2.0, top_p=1.0, top_k=5),
        SamplingParams(temperature=3.0, top_p=0.3, top_k=300),
        SamplingParams(temperature=1.0, top_p=0.5, top_k=0),
        SamplingParams(temperature=1.5, top_p=1.0, top_k=0, min_p=0.2),
        SamplingParams(temperature=3.0, top_p=1.0, top_k=0, min_p=0.05, temperature_last=True),
        SamplingParams(temperature=0.5, top_p=0.5, top_k=40, temperature_last=True),
    ],
    ids=range(8),
)
def test_draws_follow_the_exact_distribution(team, logits, sampling):
    sampler_state, count = SamplerState(sampling, 0, 0, []), 10_000
    requests = [SampleRequest(0, sampler_state, position) for position in range(count)]
    if isinstance(team, QemuTeam):  # too slow for statistics, so it must give the host's very tokens
        with Team(host_isas()[0], detect_topology(), 1) as host:
            tokens = draw(host, logits, requests)
        assert draw(team, logits, requests[:ROWS]) == tokens[:ROWS]
    else:
        tokens = draw(team, logits, requests)
    seen = np.bincount(tokens, minlength=VOCAB)
    expected = distribution(logits, sampling) * count
    assert not seen[expected == 0].any()
    assert seen[expected > 15].all()
    common = expected >= 5
    seen, expected = (
        np.append(seen[common], seen[~common].sum()),
        np.append(expected[common], expected[~common].sum()),
    )
    chi_squared, freedom = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum(), common.sum()
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(temperature=0),
        SamplingParams(top_k=1),
        SamplingParams(top_p=1e-9),
        SamplingParams(min_p=1),
        SamplingParams(1e-30),
        SamplingParams(1e-30, temperature_last=True),
    ],
)
def test_each_way_of_asking_for_the_best_token_gets_it(team, logits, sampling):
    draws = [SampleRequest(0, SamplerState(sampling, seed, 0, []), 0) for seed in range(20)]
    assert set(draw(team, logits, draws)) == {logits.argmax()}


def test_a_greedy_tie_goes_to_the_lowest_id(team, logits):
    logits[[900, 40, 41]] = 5
    assert draw(
        team, logits, [SampleRequest(0, SamplerState(SamplingParams(temperature=0), 0, 0, []), 0)]
    ) == [40]


def test_noise_depends_on_seed_sample_and_position_alone(team):
    flat, sampling = np.zeros(VOCAB, np.float32), SamplingParams(top_k=0, top_p=1)
    keys = [(1, 0, 5), (1, 0, 5), (2, 0, 5), (1, 1, 5), (1, 0, 6)]
    tokens = draw(
        team,
        flat,
        [SampleRequest(0, SamplerState(sampling, seed, sample, []), at) for seed, sample, at in keys],
    )
    assert tokens[0] == tokens[1]
    assert len(set(tokens)) == 4


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 10),
        ({"repetition_penalty": 1.1}, 30),  # 10 is in the prompt, 20 in the output
        ({"presence_penalty": -0.15}, 20),
        ({"presence_penalty": -0.07}, 10),
        ({"frequency_penalty": -0.07}, 20),  # drawn twice
        ({"logit_bias": {10: -np.inf, 30: 0.15}}, 30),
        ({"logit_bias": {1002: 100}}, 1002),
    ],
)
@pytest.mark.parametrize("shift", [0, -8.5])
def test_penalties_and_bias(team, logits, settings, best, shift):
    logits[[10, 20, 30]] = 4.0, 3.9, 3.8
    recorded, drafted = (
        SamplerState(SamplingParams(temperature=0, **settings), 0, 0, [10]) for _ in range(2)
    )
    for token in (20, 20):
        recorded.record(token)
    assert (
        draw(
            team,
            logits + np.float32(shift),
            [SampleRequest(0, recorded, 3), SampleRequest(0, drafted, 3, [20, 20])],
        )
        == [best] * 2
    )


@pytest.mark.parametrize("window", [0, 1, 3, 9, None])
@pytest.mark.parametrize("repetition", [1.0, 1.5])
def test_penalties_count_the_window_whether_tokens_are_recorded_or_drafted(window, repetition):
    prompt, output = np.random.default_rng(0).integers(0, 6, (2, 7)).tolist()
    penalties = {"repetition_penalty": repetition, "presence_penalty": 1.0, "frequency_penalty": 0.25}
    state = SamplerState(SamplingParams(penalty_window=window, **penalties), 0, 0, prompt)
    for recorded in range(len(output)):
        for end in range(recorded, len(output) + 1):
            start = 0 if window is None else max(0, len(prompt) + end - window)
            seen, drawn = (prompt + output[:end])[start:], output[max(0, start - len(prompt)) : end]
            edits = {
                id: tuple(edit) for id, *edit in zip(*state.edits(output[recorded:end]) or (), strict=True)
            }
            assert [edits.get(token, (1, 0)) for token in range(6)] == [
                (repetition if token in seen else 1, -(token in drawn) - 0.25 * drawn.count(token))
                for token in range(6)
            ]
        state.record(output[recorded])


def test_a_mask_rules_tokens_out(team, logits):
    allowed = np.zeros(1024, np.uint8)
    allowed[[3, 31, 32, 1002]] = 1
    mask, sampler_state = (
        np.packbits(allowed, bitorder="little").view(np.int32),
        SamplerState(SamplingParams(100, 1), 0, 0, []),
    )
    assert set(draw(team, logits, [SampleRequest(0, sampler_state, at, mask=mask) for at in range(200)])) == {
        3,
        31,
        32,
        1002,
    }
    assert draw(team, logits, [SampleRequest(0, sampler_state, 0, mask=mask * 0)]) == [NO_TOKEN]


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_broken_logits_give_no_token(team, logits, poison):
    logits[500] = poison
    assert draw(team, logits, [SampleRequest(0, SamplerState(SamplingParams(), 0, 0, []), 0)]) == [NO_TOKEN]


def test_the_top_tokens_are_exact_even_within_one_stripe_and_follow_the_mask(team):
    rows = np.zeros((1, 1024), np.float32)
    rows[0, :VOCAB] = np.random.default_rng(0).normal(size=VOCAB)
    rows[0, [5, 133, 261, 1002]] = 9, 9, 8, 7
    state, mask = SamplerState(SamplingParams(), 0, 0, []), np.zeros(32, np.int32)
    mask[0] = 0b110
    sampler = Sampler(rows, VOCAB, 3, team)
    sampler.fill([SampleRequest(0, state, 0, mask=each) for each in (None, mask, mask * 0)])
    team.run(Program([sampler.call]))
    for draw, ids in enumerate([np.argsort(-rows[0], kind="stable")[:8], np.array([1, 2])]):
        odds = np.exp(rows[0, ids])
        assert sampler.top_tokens(draw) == pytest.approx(dict(zip(ids, odds / odds.sum(), strict=True)), 1e-5)
    assert sampler.top_tokens(2) == {}


def test_a_wide_row_gives_the_same_whether_threads_share_it_or_not(team):
    vocab, random = 20_003, np.random.default_rng(0)
    rows = random.standard_normal((2, 20_032), np.float32)
    rows[0, [7, 7 + 16, 7 + 256, 7 + 2048]] = 9, 8, 7, 6  # in one lane of a block, and in one stripe
    rows[1, vocab - 1] = np.nan
    allowed = random.integers(0, 2, 20_032, np.uint8) | (rows[0] > 5)
    bias = {3: 10.0, 10_000: 11.0, vocab - 1: 12.0}
    allowed[list(bias)] = 1
    state = SamplerState(SamplingParams(temperature=50, top_k=9, top_p=1, logit_bias=bias), 0, 0, [])
    mask = np.packbits(allowed, bitorder="little").view(np.int32)
    requests = [SampleRequest(1, state, 0), *(SampleRequest(0, state, at, mask=mask) for at in range(99))]
    sampler = Sampler(rows, vocab, len(requests), team)

    def results(some):
        sampler.fill(some)
        team.run(Program([sampler.call]))
        return [(token, list(sampler.top_tokens(draw))) for draw, token in enumerate(sampler.tokens())]

    expected = np.where(allowed, rows[0], -np.inf)[:vocab]
    expected[list(bias)] += list(bias.values())
    best = np.argsort(-expected).tolist()
    broken, *together = results(requests)
    assert broken == (NO_TOKEN, [])
    assert {token for token, _ in together} == set(best[:9])
    assert together[0][1] == best[:8]
    assert [each for request in requests[:4] for each in results([request])] == [broken, *together[:3]]
