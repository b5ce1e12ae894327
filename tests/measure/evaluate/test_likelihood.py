import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.llm import model_of
from corewise._measure.evaluate.likelihood import likelihoods
from support.engine import recorded_steps
from support.models import log_softmax, random_tokens


def expected(llm, context, continuation):
    rows = log_softmax(llm.logits(context + continuation))[len(context) - 1 : -1]
    return rows[np.arange(len(rows)), continuation].sum(), rows.argmax(axis=1).tolist() == continuation


def questions(count):
    """Items that share a preamble, each with choices that share their start, some of them wholly."""
    pairs = []
    for item in range(count):
        context = [5, 6, 7, *random_tokens(10 + 7 * item % 40, seed=item)]
        stem, tail = random_tokens(4, seed=100 + item), random_tokens(9, seed=200 + item)
        pairs += [(context, rest) for rest in (stem + tail, stem + tail[::-1], stem, tail, tail[:1], tail)]
    return pairs


def test_each_node_of_the_trie_is_computed_once_in_full_steps(tiny_model, monkeypatch):
    pairs = questions(40)
    nodes = {tuple((c + r)[:end]) for c, r in pairs for end in range(1, len(c + r))}
    scored = {tuple((c + r)[:end]) for c, r in pairs for end in range(len(c), len(c + r))}
    with LLM(tiny_model, threads=1, max_batch_tokens=128) as llm:
        with recorded_steps(llm, monkeypatch) as steps:
            found = likelihoods(model_of(llm), pairs)
        wanted = [expected(llm, *pair) for pair in pairs[:24]]
    sizes = [sum(len(span.tokens) for span in step) for step in steps]
    assert sum(sizes) == found.computed_tokens == len(nodes)
    assert sum(span[3] for step in steps for span in step) == len(scored)
    assert len(steps) <= len(nodes) // 128 + 5
    assert found.logprobs[:24] == pytest.approx([logprob for logprob, _ in wanted], abs=1e-9)


@pytest.mark.parametrize("keywords", [{}, {"prefix_cache": False}, {"max_context": 80, "kv_memory": "40kB"}])
def test_scores_do_not_depend_on_what_the_cache_keeps(tiny_model, keywords):
    with LLM(tiny_model, threads=1, **keywords) as llm:
        context = random_tokens(20)
        likeliest = llm.generate(context, temperature=0, max_tokens=3, ignore_eos=True).token_ids
        # A context that another pair scores, an empty continuation, and the greedy one.
        pairs = [*questions(6), (context[:3], context[3:9]), (context, []), (context, likeliest)]
        found, wanted = likelihoods(model_of(llm), pairs), [expected(llm, *pair) for pair in pairs]
    assert found.logprobs == pytest.approx([logprob for logprob, _ in wanted], abs=1e-9)
    assert found.greedy == [greedy for _, greedy in wanted]
    assert found.greedy[-1]


def test_an_item_may_fill_the_context_and_is_never_cut(llm):
    tokens = random_tokens(llm.max_context + 1, seed=77)
    assert likelihoods(model_of(llm), [(tokens[:-1], tokens[-1:])]).logprobs[0] < 0
    with pytest.raises(CorewiseError, match="context of 513 tokens, and the model's holds 512"):
        likelihoods(model_of(llm), [(tokens, [5])])
    with pytest.raises(CorewiseError, match="Token id 1 "):
        likelihoods(model_of(llm), [([5], [10**6])])
