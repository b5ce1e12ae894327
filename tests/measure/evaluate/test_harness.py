"""Our fp32 against lm-eval's own `hf` model."""

import numpy as np
import pytest

from corewise import CorewiseError
from support.models import write_model
from support.server import MODEL, serving
from support.tasks import ITEMS, write_items
from support.tokenizer import write_sentencepiece_tokenizer

pytestmark = pytest.mark.reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 64


def load_both(model):
    from lm_eval.api.registry import get_model

    import corewise.harness  # noqa: F401

    arguments = f"pretrained={model},weights=fp32,kv=fp32,threads=1,max_context={CONTEXT}"
    ours = get_model("corewise").create_from_arg_string(arguments, {"batch_size": 1, "device": "cuda:0"})
    # With its logits cache, `hf` reads the wrong row where two pairs split the same tokens differently.
    settings = {"dtype": "float32", "device": "cpu", "max_length": CONTEXT, "logits_cache": False}
    return ours, get_model("hf")(str(model), **settings)


@pytest.fixture(scope="module")
def smol():
    ours, theirs = load_both(SMOL)
    with ours.llm:
        yield ours, theirs


@pytest.fixture(scope="module", params=["no BOS", "BOS"])
def both(request, tmp_path_factory):
    if request.param == "no BOS":
        yield request.getfixturevalue("smol")
        return
    folder = write_model(tmp_path_factory.mktemp("bos"))
    write_sentencepiece_tokenizer(folder)
    ours, theirs = load_both(folder)
    with ours.llm:
        yield ours, theirs


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, place) for place, each in enumerate(arguments)]


def test_tasks_score_the_same_in_process_and_over_http(smol, tmp_path):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from corewise._measure.evaluate.tasks import load_tasks, run_task

    ours, theirs = smol
    with serving(ours.llm) as server:
        url = f"{server.url}/v1/completions"
        client = LocalCompletionsAPI(url, "huggingface", model=MODEL, tokenizer=SMOL, batch_size=4)
        for name, task in load_tasks(list(ITEMS), write_items(tmp_path)).items():
            wanted = run_task(theirs, name, task, None)
            for model in (ours, client):
                found = run_task(model, name, task, None)
                assert found.by_item == wanted.by_item
                np.testing.assert_allclose(found.loglikelihoods, wanted.loglikelihoods, atol=1e-3)


def test_odd_contexts_and_texts_beyond_the_context(both):
    pairs = requests(("", "Hello world"), ("Hello ", "world"), ("<s>Hello", " world"), ("1, 2, 3, 4", ","))
    found, wanted = (np.array(model.loglikelihood(pairs)) for model in both)
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    texts = requests(("Hello",), ("Hello world, Hello. " * 15,))
    assert len(both[0].tok_encode(texts[1].args[0])) > CONTEXT
    np.testing.assert_allclose(*(model.loglikelihood_rolling(texts) for model in both), atol=1e-2)


def test_a_continuation_with_no_token_of_its_own_is_not_scored_as_certain(tiny_model):
    from corewise.harness import CorewiseLM

    model = CorewiseLM(str(tiny_model), threads=1)
    assert len(model.tok_encode("Hello")) <= len(model.tok_encode("Hell"))
    with model.llm, pytest.raises(CorewiseError, match="'o' merges into"):
        model.loglikelihood(requests(("Hell", "o")))


def test_chats_and_generation(smol):
    ours, theirs = smol
    chat = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "It is "}]
    for messages, ends_turn in ((chat[:1], True), (chat, False)):
        assert ours.apply_chat_template(messages, ends_turn) == theirs.apply_chat_template(
            messages, ends_turn
        )
    asked = requests(
        ("One, two,", {"until": [" five"], "max_gen_toks": 8}),
        (ours.apply_chat_template(chat[:1]), {"until": [], "max_gen_toks": 4, "do_sample": False}),
    )
    assert ours.generate_until(asked) == theirs.generate_until(asked)
    with pytest.raises(CorewiseError, match="may generate 256"):
        ours.generate_until(requests(("One", {})))
