from types import SimpleNamespace

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine import runner
from corewise._engine.api.llm import model_of
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Stream
from corewise._engine.history import Guess
from corewise._engine.pages import CacheNamespace
from corewise._engine.scheduler import DecodeCostModel, PrefillChunker
from corewise._engine.speculation import Speculator
from support.engine import engine_of
from support.models import random_tokens, write_model
from support.tokenizer import write_sentencepiece_tokenizer


@pytest.fixture(scope="module")
def twin(tiny_model):
    """Drafts for itself, so every draft is kept."""
    with LLM(tiny_model, draft=tiny_model, speculate=6) as llm:
        yield llm


def test_a_draft_that_shares_the_noise_is_kept_at_any_temperature(twin):
    keywords = {"temperature": 2, "top_k": 0, "presence_penalty": 1, "max_tokens": 50, "ignore_eos": True}
    output = twin.generate([5, 6], seed=1, **keywords)
    assert (output.stats.acceptance_rate, len(output.token_ids)) == (1.0, 50)


def test_nothing_after_a_stop_inside_an_accepted_run_counts(twin, llm):
    keywords = {"seed": 5, "temperature": 2, "top_k": 0, "logit_bias": {2: 3}}
    outputs = [model.generate([5, 6], n=12, **keywords) for model in (llm, twin)]
    assert len({len(output.token_ids) % 7 for output in outputs[0]}) > 3
    for plain, speculated in zip(*outputs, strict=True):
        assert (speculated.token_ids, speculated.finish_reason) == (plain.token_ids, "stop")
        assert speculated.token_ids.index(2) == speculated.stats.generated_tokens - 1


@pytest.mark.parametrize(
    "keywords",
    [
        {"logit_bias": {2: 100}, "min_tokens": 10},
        {"logit_bias": {70: 100}, "min_tokens": 10, "stop_token_ids": [70], "ignore_eos": True},
        {"logit_bias": {2: 100}, "min_tokens": 10, "regex": "[a-z]+"},
    ],
)
def test_min_tokens_ends_inside_an_accepted_run(twin, llm, keywords):
    sampling = {
        "seed": 3,
        "temperature": 2,
        "temperature_last": True,
        "presence_penalty": 2,
        "penalty_window": 3,
    }
    plain, speculated = (model.generate([5, 6], **sampling, **keywords) for model in (llm, twin))
    assert (speculated.token_ids, speculated.finish_reason) == (plain.token_ids, "stop")
    assert (plain.token_ids[10:], speculated.stats.acceptance_rate > 0) == ([*keywords["logit_bias"]], True)


def test_a_draft_model_catches_up_one_chunk_per_step(tiny_model, monkeypatch):
    with LLM(tiny_model, draft=tiny_model, speculate=1, max_batch_tokens=100) as llm:
        draft, chunks = engine_of(llm).core._draft.runner, []
        step = draft.step
        monkeypatch.setattr(draft, "step", lambda batch, draws: chunks.append(batch[0]) or step(batch, draws))
        llm.generate(list(range(3, 303)), max_tokens=7, temperature=0, ignore_eos=True)
    assert [(chunk.position, chunk.logit_rows) for chunk in chunks[:4]] == [
        (0, 0),
        (100, 0),
        (200, 0),
        (300, 1),
    ]
    assert len(chunks[3].tokens) >= 4  # the target has drawn them meanwhile


def test_drafts_stop_at_the_end_of_the_context_and_give_their_pages_back(twin):
    assert len(twin.generate(random_tokens(500), ignore_eos=True).token_ids) == 12
    pool = engine_of(twin).core._speculator._draft_model.runner.pool
    assert pool.available == pool.size


@pytest.mark.parametrize("changes", [{"vocab_size": 352}, {"max_position_embeddings": 30}])
def test_a_draft_may_be_padded_otherwise_or_hold_less(tiny_model, llm, tmp_path, changes):
    other, keywords = write_model(tmp_path, **changes), {"seed": 1, "max_tokens": 60, "logit_bias": {319: 1}}
    with LLM(tiny_model, draft=other, speculate=3) as drafted:
        assert drafted.generate([5], **keywords).token_ids == llm.generate([5], **keywords).token_ids


def test_a_draft_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    write_sentencepiece_tokenizer(write_model(tmp_path))
    with pytest.raises(CorewiseError, match="tokenizers differ"):
        LLM(tiny_model, draft=tmp_path)


def test_a_draft_computes_only_common_tokens_while_the_text_keeps_to_them(tiny_model, llm, monkeypatch):
    monkeypatch.setattr(runner, "SHORT_VOCAB", 128)
    monkeypatch.setattr(runner, "_LEAST_SAVING", 0)
    with LLM(tiny_model, draft=tiny_model, speculate=3) as twin:
        logits = engine_of(twin).core._draft.runner.logits
        for allowed in (range(40, 120), range(130, 250)):
            keywords = {"seed": 1, "max_tokens": 30, "logit_bias": dict.fromkeys(allowed, 100)}
            logits[:] = 0
            output = twin.generate(list(allowed), **keywords)
            assert output.token_ids == llm.generate(list(allowed), **keywords).token_ids
            assert output.stats.acceptance_rate > 0.8
            assert (logits[0, :128].all(), logits[0, 128:].any()) == (True, allowed.start > 128)


def drafts_kept(llm, tenant):
    """The drafted and the accepted tokens of one answer, which is always the same."""
    keywords = {"seed": 1, "temperature": 3, "top_k": 0, "max_tokens": 60, "ignore_eos": True}
    submit = model_of(llm).prepare([EncodedPrompt([5, 6, 7])], keywords, started=0, tenant=tenant)
    stats = Stream(submit)._outputs()[0].stats
    return stats.drafted_tokens, round(stats.drafted_tokens * stats.acceptance_rate)


def test_only_a_single_owner_s_earlier_answers_are_drafted_from(tiny_model):
    with LLM(tiny_model, speculate=5) as llm:
        cold = drafts_kept(llm, "shared")
        assert cold[1] < 10
        assert drafts_kept(llm, "shared") == drafts_kept(llm, None) == cold
        assert drafts_kept(llm, None)[1] > 40
        assert drafts_kept(llm, "shared") == drafts_kept(llm, "another") == cold
    with LLM(tiny_model, speculate=5, prefix_cache=False) as llm:
        assert drafts_kept(llm, None) == drafts_kept(llm, None) == cold
        speculator = engine_of(llm).core._speculator
        assert not speculator._histories
        assert not speculator._chains


class Scripted:
    """A request whose whole output is known."""

    def __init__(self, script, prompt):
        self.script, self.tokens, self.generated = script, script[:prompt], 1
        self.namespace, self.spec = CacheNamespace(), SimpleNamespace(end_tokens=())

    @property
    def remaining(self):
        return len(self.script) - len(self.tokens)


class ScriptedDrafter:
    """Right on about this share of tokens. If it `knows` when, it says so."""

    def __init__(self, accuracy, step_s, *, knows=False):
        self.right = np.random.default_rng(0).random(10_000) < accuracy
        self.scores = np.where(self.right, 0.95, 0.05) if knows else np.full(10_000, 0.6)
        self.step_s, self.cost, self.spent_s = step_s, DecodeCostModel(), 0

    def step(self, drafts):
        self.cost.observe(1, self.step_s)
        self.spent_s += self.step_s
        places = {request: len(request.tokens) + len(own) for request, own in drafts.items()}
        return {
            request: Guess(request.script[i] if self.right[i] else 0, self.scores[i])
            for request, i in places.items()
        }

    def backlog(self, request):
        return 1

    def roll_back(self, request):
        pass


def speedup(script, prompt, step_s, drafter=None):
    """What `auto` gains over no speculation, on a machine whose step of n tokens takes `step_s(n)`."""
    cost, request, seconds = DecodeCostModel(), Scripted(script, prompt), 0
    speculator = Speculator(None, cost, drafter)
    while request.remaining:
        drafts = speculator.propose([request], 100, beside_prompts=False).get(request, [])
        truth = script[len(request.tokens) :]
        kept = truth[: 1 + next((i for i, token in enumerate(drafts) if token != truth[i]), len(drafts))]
        cost.observe(1 + len(drafts), step_s(1 + len(drafts)))
        seconds += step_s(1 + len(drafts))
        request.tokens += kept
        request.generated += len(kept)
        speculator.observe(request, len(kept), drafts, lambda depth: {})
    return (len(script) - prompt) * step_s(1) / (seconds + (drafter.spent_s if drafter else 0))


def memory_bound(tokens):
    return max(1, tokens / 6)


def compute_bound(tokens):
    return tokens


NOISE = random_tokens(1500)
MISLEADING = [token % 12 for token in NOISE]  # short matches everywhere, and nearly all wrong


def test_auto_copies_a_quotation_many_tokens_at_a_time():
    assert speedup(NOISE[:300] * 2, 301, memory_bound) > 5


@pytest.mark.parametrize("step_s", [memory_bound, compute_bound])
@pytest.mark.parametrize("script", [NOISE, MISLEADING], ids=["noise", "misleading"])
def test_auto_gives_up_where_guesses_do_not_pay(script, step_s):
    assert speedup(script, 500, step_s) > 0.97


def test_auto_uses_a_good_draft_model_and_drops_a_bad_or_slow_one():
    assert speedup(NOISE, 20, memory_bound, ScriptedDrafter(0.75, step_s=0.1)) > 1.9
    assert speedup(NOISE, 20, memory_bound, ScriptedDrafter(0.0, step_s=0.1)) > 0.97
    assert speedup(NOISE, 20, memory_bound, ScriptedDrafter(0.75, step_s=1.0)) > 0.97


def test_auto_stops_drafting_where_the_draft_model_is_unsure():
    def step_s(tokens):
        return 0.8 + 0.2 * tokens

    knowing, blind = (ScriptedDrafter(0.7, step_s=0.1, knows=knows) for knows in (True, False))
    assert speedup(NOISE, 20, step_s, knowing) > 1.2 * speedup(NOISE, 20, step_s, blind)


def test_one_plain_step_shows_what_a_size_that_was_always_used_costs():
    cost = DecodeCostModel()
    for tokens in [2] * 50 + [1]:
        cost.observe(tokens, 0.01 * (1.4 if tokens == 2 else 1))
    assert cost.seconds(2) / cost.seconds(1) == pytest.approx(1.4, rel=0.1)


def test_the_cost_of_a_size_survives_a_change_in_the_machine_s_speed():
    cost = DecodeCostModel()
    for tokens in [1, 8] * 50:
        cost.observe(tokens, 0.01 * tokens)
    for _ in range(30):
        cost.observe(1, 0.03)
    assert (cost.seconds(1), cost.seconds(8)) == pytest.approx((0.03, 0.24), rel=0.1)


def test_a_prompt_chunk_is_sized_to_four_decode_steps():
    cost = DecodeCostModel()
    chunker = PrefillChunker(cost, attention_breakeven_len=1e9, windows=[None])
    cost.observe(1, 0.02)
    chunker.observe([(0, 500)], 0.5)
    assert chunker.token_budget(1).tokens == pytest.approx(80)
