import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.scheduler import DecodeCostModel, PrefillChunker
from corewise._engine.speculation import NgramIndex, Speculator
from support.engine import engine_of
from support.models import random_tokens, write_model
from support.tokenizer import write_sentencepiece_tokenizer


@pytest.mark.parametrize(
    ("tokens", "matched", "guess"),
    [
        ([1, 2, 3], 0, []),
        ([1], 0, []),
        ([1, 2, 3, 4, 5, 6, 1], 1, [2, 3, 4, 5]),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], 2, [7, 8, 9, 2]),  # the longer match beats the later one
        ([1, 5, 0, 1, 6, 3, 4, 4, 1], 1, [6, 3, 4, 4]),  # of equal ones, the later
        ([3, 1, 2, 1, 2], 2, [1, 2, 1, 2]),  # a loop goes on
        ([0xD800, 2_000_000, 0xD800], 1, [2_000_000, 0xD800] * 2),
    ],
)
def test_ngram_guesses(tokens, matched, guess):
    index = NgramIndex()
    index.propose(tokens[: len(tokens) // 2 + 1], 4)
    assert index.propose(tokens, 4) == (matched, guess)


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


def test_a_draft_model_catches_up_one_chunk_per_step(tiny_model, monkeypatch):
    with LLM(tiny_model, draft=tiny_model, speculate=1, max_batch_tokens=100) as llm:
        draft, chunks = engine_of(llm).core._draft.runner, []
        step = draft.step
        monkeypatch.setattr(draft, "step", lambda batch, draws: chunks.append(batch[0]) or step(batch, draws))
        output = llm.generate(random_tokens(350), max_tokens=7, ignore_eos=True)
    # The last chunk holds the four tokens that the target has drawn meanwhile.
    assert [len(chunk.tokens) for chunk in chunks] == [100, 100, 100, 54]
    assert output.stats.acceptance_rate == 1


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


class Scripted:
    """A request whose whole output is known."""

    def __init__(self, script, prompt):
        self.script, self.tokens, self.generated = script, script[:prompt], 1

    @property
    def remaining(self):
        return len(self.script) - len(self.tokens)


class ScriptedDrafter:
    """Right on about this share of tokens."""

    def __init__(self, accuracy, step_s):
        self.right = np.random.default_rng(0).random(10_000) < accuracy
        self.step_s, self.cost, self.spent_s = step_s, DecodeCostModel(), 0

    def draft(self, depths):
        for _ in range(max(depths.values())):
            self.cost.observe(1, self.step_s)
            self.spent_s += self.step_s
        places = {
            request: range(len(request.tokens), len(request.tokens) + depth)
            for request, depth in depths.items()
        }
        return {
            request: [request.script[i] if self.right[i] else -1 for i in span]
            for request, span in places.items()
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
        speculator.observe(request, kept)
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


def test_the_cost_of_a_size_survives_a_change_in_the_machine_s_speed():
    cost = DecodeCostModel()
    for tokens in [1, 8] * 50:
        cost.observe(tokens, 0.01 * tokens)
    for _ in range(30):
        cost.observe(1, 0.03)
    assert (cost.seconds(1), cost.seconds(8)) == pytest.approx((0.03, 0.24), rel=0.05)


def test_a_prompt_chunk_is_sized_to_four_decode_steps():
    cost = DecodeCostModel()
    chunker = PrefillChunker(cost, attention_breakeven_len=1e9, windows=[None])
    cost.observe(1, 0.02)
    chunker.observe([(0, 500)], 0.5)
    assert chunker.token_budget(1).tokens == pytest.approx(80)
