"""Every release must open what release 0.1.0 wrote. If this fails, mend the reader, not the fixtures.

Fusion decides which tensors share a matrix, so a change to it could orphan one family's saved files.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import FORMATS
from corewise._models.convert import WeightLoader, store
from corewise._models.convert.saving import stored_quant_specs
from corewise._models.graph import NumpyReference
from corewise._text import ChatTemplate
from support.families import write_variant
from support.models import kl_divergence, median_divergence
from support.saved_files import FIXTURE, TOKENS, VERSION_1, split

FIXTURE_LOGITS = FIXTURE.with_suffix(".npy")
MANIFESTS = json.loads((VERSION_1 / "manifests.json").read_text())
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
    quant_specs = WeightLoader(model.checkpoint, model.graph, "auto").quant_specs
    arrays = store.StoredWeights(model.checkpoint.container, model.graph, quant_specs).load(threads=1).arrays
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


def read_manifest(manifest, folder):
    """The format of each matrix, as the reader of saved files finds it."""
    checkpoint = SimpleNamespace(location="the file", fields=lambda kind: ConfigReader(manifest[kind], kind))
    graph = ModelSource.open(folder).graph
    quant_specs = stored_quant_specs(checkpoint, graph)
    return [quant_specs(stack[0], stack[0].parts[0].weight).format.name for stack in graph.stacks]


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_familys_manifest_is_read(tmp_path, name):
    formats = read_manifest(MANIFESTS[name], write_variant(tmp_path, name))
    assert formats == [matrix["format"] for matrix in MANIFESTS[name]["matrices"].values()]


def test_a_manifest_of_another_fusion_is_refused(tmp_path):
    with pytest.raises(CorewiseError, match="as this release arranges it"):
        read_manifest(MANIFESTS["phi3"], write_variant(tmp_path, "llama"))


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "int3"], ids=["experts", "fused and transposed", "int3"])
def test_a_file_gives_the_logits_that_it_gave(name):
    """They were stored in half precision, and each CPU rounds a matmul's inputs in its own way."""
    with LLM(VERSION_1 / f"{name}.safetensors", kv="fp32", threads=1) as llm:
        assert median_divergence(np.load(VERSION_1 / f"{name}.npy"), llm.logits(TOKENS)) < TOLERANCE
