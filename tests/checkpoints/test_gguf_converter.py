"""Tiny models as llama.cpp's own converter writes them, against transformers' logits for the originals."""

import pytest

from corewise import LLM
from corewise._checkpoints.gguf.header import read_header
from support.converter import convert
from support.families import mtp_logits, reference_logits, sample, stored, write_variant
from support.models import kl_divergence
from support.stored_logits import TOKENS
from support.tiny import CONVERTED, WITH_MTP

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """The file of each case that this run has selected, and the converter's log."""
    selected = [
        item.callspec.params["case"] for item in request.session.items if item.module is request.module
    ]
    folders = {case: write_variant(tmp_path_factory.mktemp(case[0]), case[0]) for case in selected}
    files = {case: tmp_path_factory.mktemp("gguf") / "model.gguf" for case in selected}
    return files, convert([folders[case], files[case], *case[2:]] for case in selected)


@pytest.mark.parametrize("case", CONVERTED, ids=lambda case: "".join([case[0], *case[2:]]))
def test_the_gguf_gives_the_same_logits(converted, case):
    (name, architecture, *_), (files, log) = case, converted
    assert files[case].exists(), "\n".join(line for line in log.splitlines() if not line.startswith("INFO"))
    assert read_header([files[case]]).metadata["general.architecture"] == architecture
    assert abs(sample(reference_logits(files[case])) - stored(name)).max() < 2e-4
    if name in WITH_MTP and "--no-mtp" not in case:
        assert abs(sample(mtp_logits(files[case], TOKENS)) - stored(f"{name}.mtp")).max() < 2e-4
    with LLM(files[case], weights="fp32", kv="fp32", max_context=len(TOKENS)) as llm:
        assert kl_divergence(stored(name), sample(llm.logits(TOKENS))) < 1e-6
