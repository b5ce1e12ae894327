"""What release 0.1.0 wrote for each family. If this fails, mend the reader, and never write the files again.

Fusion decides which tensors share a matrix, so a change to it could orphan one family's saved files.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.saving import stored_quant_specs
from support.families import write_variant
from support.models import median_divergence
from support.saved_files import TOKENS

FOLDER = Path(__file__).parents[2] / "support/version_1"
MANIFESTS = json.loads((FOLDER / "manifests.json").read_text())


def read_manifest(manifest, folder):
    """The format of each matrix, as the reader of saved files finds it."""
    checkpoint = SimpleNamespace(location="the file", fields=lambda kind: ConfigReader(manifest[kind], kind))
    graph = ModelSource.open(folder).graph
    forms = stored_quant_specs(checkpoint, graph)
    return [forms(stack[0], stack[0].parts[0].weight).format.name for stack in graph.stacks]


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_familys_manifest_is_read(tmp_path, name):
    formats = read_manifest(MANIFESTS[name], write_variant(tmp_path, name))
    assert formats == [matrix["format"] for matrix in MANIFESTS[name]["matrices"].values()]


def test_a_manifest_of_another_fusion_is_refused(tmp_path):
    with pytest.raises(CorewiseError, match="as this release arranges it"):
        read_manifest(MANIFESTS["phi3"], write_variant(tmp_path, "llama"))


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2"], ids=["experts", "fused and transposed"])
def test_a_file_gives_the_logits_that_it_gave(name):
    """They were stored in half precision, and each CPU rounds a matmul's inputs in its own way."""
    with LLM(FOLDER / f"{name}.safetensors", kv="fp32", threads=1) as llm:
        assert median_divergence(np.load(FOLDER / f"{name}.npy"), llm.logits(TOKENS)) < 2e-3
