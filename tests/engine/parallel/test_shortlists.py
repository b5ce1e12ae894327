"""A draw from the ranks' shortlists against the same draw from all the logits, and a step's message."""

import numpy as np
import pytest

from corewise._engine.parallel.driver import shortlists_for
from corewise._engine.parallel.protocol import StepMessage, pack, unpack
from corewise._engine.request_options import SamplingParams
from corewise._engine.sampling import Sampler, SampleRequest, SamplerState, SamplingArrays
from corewise._kernels import NO_TOKEN
from corewise._kernels.sampling import merge_shortlists, shortlist
from corewise._models.graph import SequenceChunk
from corewise._runtime.cpu import choose_isa
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology

VOCAB, WIDTH, ROWS = 1003, 1024, 500
STRETCHES = range(336), range(336, VOCAB)


def over_the_wire(parts):
    return unpack(np.frombuffer(pack(parts), np.uint8))


@pytest.fixture(scope="module")
def both_ways():
    def draw(logits, draws):
        lists, isa = np.array(shortlists_for(draws)), team.isa
        assert len(lists) == len(draws)
        entries, count = np.zeros((2, ROWS * 130, 2), np.int32), np.array([len(lists)])
        merged, sent = np.zeros_like(logits), SamplingArrays(ROWS, VOCAB, ROWS)
        plain, short = Sampler(logits, VOCAB, ROWS, team), Sampler(merged, VOCAB, ROWS, team)
        plain.fill(draws)
        sent.fill(draws)
        short.restore(over_the_wire(sent.used()))
        calls = [
            shortlist.bind(isa, own, logits[:, ids.start :], lists, count, short.arrays, ids=ids)
            for own, ids in zip(entries, STRETCHES, strict=True)
        ]
        calls.append(
            merge_shortlists.bind(isa, merged, entries, lists, count, short.arrays.rows, vocab_size=VOCAB)
        )
        team.run(Program([*calls, short.call, plain.call]))
        return short.tokens(), plain.tokens()

    with Team(choose_isa(), detect_topology(), threads=1) as team:
        yield draw


@pytest.fixture
def logits():
    return np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32) * 2 - 9


def draws_of(sampling, mask=None, count=ROWS):
    sampler_state = SamplerState(
        sampling, seed=1, sample=0, prompt=range(0, VOCAB, 3), end_tokens=range(0, VOCAB, 2)
    )
    masks = [mask if row % 2 else None for row in range(count)]
    return [
        SampleRequest(row, sampler_state, row, mask=masks[row], reads_logits=False) for row in range(count)
    ]


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(temperature=0, top_k=0),
        SamplingParams(),
        SamplingParams(temperature=5, top_p=1, top_k=128),
        SamplingParams(temperature=2, top_k=5, min_p=0.5),
        SamplingParams(top_k=3, repetition_penalty=1.5, logit_bias={7: 6.0, 335: 5.0, 336: 5.0, 1002: 6.0}),
        SamplingParams(top_k=3, repetition_penalty=0.5),
        SamplingParams(temperature=3, top_k=20, min_p=0.1, temperature_last=True),
        SamplingParams(top_k=3, repetition_penalty=0.5, penalty_window=40, min_tokens=1),
    ],
)
def test_the_tokens_are_the_same(both_ways, logits, sampling):
    mask = np.random.default_rng(1).integers(-(2**31), 2**31, WIDTH // 32, np.int32)
    short, plain = both_ways(logits, draws_of(sampling, mask))
    assert short == plain
    assert NO_TOKEN not in plain


def test_what_a_shortlist_cannot_stand_for_gives_no_token(both_ways, logits):
    logits[0, 400:404] = 5  # more ties than there is room for
    logits[2, 5] = np.nan
    logits[4, [300, 500, 501]] = 5
    short, plain = both_ways(
        logits, draws_of(SamplingParams(temperature=0), np.zeros(WIDTH // 32, np.int32), 5)
    )
    assert plain == [400, NO_TOKEN, NO_TOKEN, NO_TOKEN, 300]
    assert short == [NO_TOKEN] * 4 + [300]


def test_only_a_small_top_k_with_unread_logits_gets_a_shortlist():
    def draw(reads_logits=False, **settings):
        return SampleRequest(
            0, SamplerState(SamplingParams(**settings), 0, 0, []), 0, reads_logits=reads_logits
        )

    draws = [draw(top_k=0), draw(top_k=10), draw(top_k=129), draw(True), draw(temperature=0, top_k=0)]
    assert shortlists_for(draws) == [(1, 0, 12), (4, 12, 15)]


def test_a_step_survives_the_wire():
    batch = [SequenceChunk([5, 6, 7], 64, [3, 9], 0), SequenceChunk([8], 0, [2], 1)]
    order = StepMessage(1, True, batch, [[4, 9]], [[0, 0, 52]], [], [0])
    verb, data = over_the_wire([b"odd", order.encode()])
    assert (verb.tobytes(), StepMessage.decode(data)) == (b"odd", order)


@pytest.mark.parametrize(
    ("shortlist", "row"),
    [([1, 0, 52], 0), ([0, -1, 52], 0), ([0, 52, 52], 0), ([0, 0, 53], 0), ([0, 0, 52], 4)],
)
def test_an_order_out_of_range_reaches_no_kernel(shortlist, row):
    order, limits = (
        StepMessage(0, False, [], [], [[0, 0, 52]], [3], []),
        {"draws": 1, "entries": 52, "rows": 4},
    )
    order.check(**limits)
    with pytest.raises(AssertionError, match="out of range"):
        order._replace(shortlists=[shortlist], whole_rows=[row]).check(**limits)


@pytest.mark.parametrize(
    ("name", "value"), [("rows", -1), ("rows", 2), ("top_k", 0), ("top_k", VOCAB + 1), ("edit_spans", 10**6)]
)
def test_nor_does_a_draw(name, value):
    sent, received = SamplingArrays(2, VOCAB, 2), SamplingArrays(2, VOCAB, 2)
    sent.fill(draws_of(SamplingParams(), count=2))
    assert received.restore(over_the_wire(sent.used())) == 2
    getattr(sent.arrays, name)[0] = value
    with pytest.raises(AssertionError, match="out of range"):
        received.restore(over_the_wire(sent.used()))
