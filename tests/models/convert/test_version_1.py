"""Every release must open the files of every earlier one. If this fails, mend the reader, not the fixture."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import FORMATS
from corewise._models.convert import WeightLoader, store
from corewise._models.graph import NumpyReference
from corewise._text import ChatTemplate
from support.models import kl_divergence
from support.saved_files import FIXTURE, FIXTURE_LOGITS, TOKENS, split

METADATA = split(FIXTURE.read_bytes())[0]["__metadata__"]
VERSION_1_FORMATS = {
    *("fp32", "fp16", "bf16", "int8", "int4", "int5", "int6"),
    *("int4-rtn-g32", "int4-rtn-g128", "mxfp4", "mxfp8", "mxint8"),
}
TOLERANCE = 2e-3
"""Of KL divergence. The stored logits had their inputs rounded, in ways that differ between CPUs."""


def tensors_of(key, entry, arrays):
    """The checkpoint's tensors that one of the `matrices` stands for, as docs/file-format.md says."""
    roles = {name.partition(":")[2]: array for name, array in arrays.items() if name.startswith(f"{key}:")}
    matrix = FORMATS[entry["format"]].dequantize(roles)
    if block := entry.get("rotation"):
        signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
        matrix = (matrix.reshape(-1, block) @ signs).reshape(matrix.shape) * roles["channels"]
    start = 0
    for index, part in enumerate(entry["parts"]):
        rows = np.arange(part["shape"][0])
        rows = rows // 16 * 32 + 16 * index + rows % 16 if entry["gated"] else start + rows
        start += len(rows)
        yield part["name"], matrix[rows, : part["shape"][1]]
        if "bias" in part:
            yield part["bias"]["name"], roles["bias"][rows]


def test_the_fixture_holds_the_formats_of_version_1():
    assert METADATA["version"] == "1"
    assert {matrix["format"] for matrix in METADATA["matrices"].values()} >= VERSION_1_FORMATS


def test_the_fixture_opens_and_means_its_stored_logits():
    model = ModelSource.open(FIXTURE)
    forms = WeightLoader(model.checkpoint, model.graph, "auto").quant_specs
    arrays = store.StoredWeights(model.checkpoint.container, model.graph, forms).load(threads=1).arrays
    tensors = {key: arrays[f"{key}:values"] for key in METADATA["vectors"]}
    for key, entry in METADATA["matrices"].items():
        tensors |= tensors_of(key, entry, arrays)
    logits = NumpyReference(tensors.__getitem__, [TOKENS]).run(model.graph.logits)
    assert kl_divergence(np.load(FIXTURE_LOGITS), logits) < TOLERANCE
    ids = ChatTemplate.load(model.checkpoint.text).encode(
        model.tokenizer, [{"role": "user", "content": "Hi"}]
    )
    assert (ids[0], model.tokenizer.decode(ids)) == (1, "user\nHi\nassistant\n")


@pytest.mark.reference  # compiling every format takes too long for the default run
def test_the_kernels_give_the_stored_logits():
    with LLM(FIXTURE, kv="fp32", threads=1) as llm:
        assert kl_divergence(np.load(FIXTURE_LOGITS), llm.logits(TOKENS)) < TOLERANCE
