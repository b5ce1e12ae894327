"""`min_tokens`, `stop_token_ids` and `skip_special_tokens`."""

import pytest

from corewise import CorewiseError

A = 3 + ord("a")


def test_a_stop_token_ends_the_output_without_its_text(llm):
    output = llm.generate("Hi", logit_bias={A: 100}, stop_token_ids=[A], ignore_eos=True)
    assert (output.text, output.token_ids, output.finish_reason) == ("", [A], "stop")


@pytest.mark.parametrize(("keywords", "text"), [({"choice": ["yes"]}, "yes"), ({"regex": "b?"}, "b")])
def test_a_constraint_that_has_run_out_ends_before_min_tokens(llm, keywords, text):
    output = llm.generate("Hi", logit_bias={2: 100}, min_tokens=20, **keywords)
    assert (output.text, output.finish_reason) == (text, "stop")


def test_a_stop_token_that_the_constraint_forces_is_drawn(llm):
    assert llm.generate("Hi", regex="[bc]a[bc]", stop_token_ids=[A], min_tokens=9).token_ids[1:] == [A]


def test_special_tokens_may_be_skipped(llm):
    keywords = {"logit_bias": {1: 100}, "max_tokens": 2}
    for run, given in ((llm.generate, "Hi"), (llm.chat, [{"role": "user", "content": "Hi"}])):
        texts = [run(given, skip_special_tokens=skips, **keywords).text for skips in (False, True)]
        assert texts == ["<|im_start|>" * 2, ""]


@pytest.mark.parametrize("ids", [[320], [-1], [1.5], 7, "7", [7] * 1025])
def test_bad_stop_tokens(llm, ids):
    with pytest.raises(CorewiseError, match="stop_token_ids"):
        llm.generate("Hi", stop_token_ids=ids)
