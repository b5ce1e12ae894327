import math

import numpy as np
import pytest

from corewise._measure.evaluate.metrics import TaskResult, compare, kl_divergence, score_table
from corewise._measure.evaluate.perplexity import cut_chunks
from corewise._text import Tokenizer
from support.tokenizer import write_sentencepiece_tokenizer


def test_kl_divergence_is_from_the_reference():
    p, q = np.log(np.float32([[0.5, 0.5], [0.9, 0.1]])), np.log(np.float32([[0.9, 0.1], [0.5, 0.5]])) + 7
    wanted = [math.log(5 / 3), 0.9 * math.log(1.8) + 0.1 * math.log(0.2)]
    assert kl_divergence(p, q) == pytest.approx(wanted, rel=1e-5)


def test_differences_are_paired_and_tasks_weigh_the_same():
    def results(long, short):
        return {"long": TaskResult(4, {"acc": long}, {}, []), "short": TaskResult(2, {"acc": short}, {}, [])}

    scores = compare({"a": results([1, 1, 0, 0], [1, 0]), "b": results([1, 0, 0, 0], [1, 0])})
    assert score_table(scores)[1:] == [
        ["long", "4", "acc (%)", "a", "50.00 ± 28.87", ""],
        ["long", "4", "acc (%)", "b", "25.00 ± 25.00", "-25.00 ± 25.00"],
        ["short", "2", "acc (%)", "a", "50.00 ± 50.00", ""],
        ["short", "2", "acc (%)", "b", "50.00 ± 50.00", "+0.00 ± 0.00"],
        ["mean", "6", "acc (%)", "a", "50.00 ± 28.87", ""],
        ["mean", "6", "acc (%)", "b", "37.50 ± 27.95", "-12.50 ± 12.50"],
    ]


def test_every_chunk_starts_with_bos_and_a_limit_changes_none(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    tokenizer, text = Tokenizer.load(tmp_path), "Hello world " * 2000 + "Hello"
    tokens, chunks = (
        tokenizer.encode(text, add_special_tokens=True),
        cut_chunks(tokenizer, text, "it", 9, None),
    )
    assert chunks == [[1, *tokens[start + 1 : start + 9]] for start in range(0, len(tokens) - 8, 9)]
    for limit in (1, 200, 10_000):
        assert cut_chunks(tokenizer, text, "it", 9, limit) == chunks[:limit]
