"""Tiny models as llama.cpp's own converter writes them, against the originals."""

import pytest

from corewise import LLM
from corewise._checkpoints.gguf.header import read_header
from support.converter import RAW_CONFIG, convert
from support.families import TRAINED, mtp_logits, reference_logits, sample, stored, write_variant
from support.layouts import CONTEXT, HEAD_DIM
from support.models import kl_divergence
from support.stored_logits import TOKENS
from support.tiny import CONVERTED, WITH_MTP

pytestmark = pytest.mark.reference


def _drop_masks(tensors):
    for name in [name for name in tensors if name.endswith((".attn.bias", ".masked_bias"))]:
        del tensors[name]


FUSE = "--fuse-qkv"
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 64}
_THETA, _GEMMA = {"rope_theta": 10_000.0}, {"query_pre_attn_scalar": HEAD_DIM}
OLDER = {
    # a variant, its architecture and flags: changes to its config, mostly of what a GGUF cannot hold
    ("llama", "llama"): {"rope_scaling": _LLAMA3},
    ("llama", "llama", FUSE): {},
    ("mixtral", "llama"): {"sliding_window": None},
    ("mixtral", "llama", FUSE): {"sliding_window": None},
    ("qwen2", "qwen2", FUSE): {},
    ("qwen3", "qwen3"): {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, TRAINED: 128}},
    ("qwen3", "qwen3", FUSE): {},
    ("qwen3_moe", "qwen3moe"): {},
    ("qwen3_moe", "qwen3moe", FUSE): {},
    ("gemma", "gemma", FUSE): _THETA,
    ("gemma2", "gemma2", FUSE): _GEMMA | _THETA,
    ("gemma3_text", "gemma3"): _GEMMA | {"sliding_window_pattern": 6},
    ("gemma3_text", "gemma3", FUSE): _GEMMA | {"sliding_window_pattern": 1},
    ("phi3", "phi3"): {},
    ("phi3-long", "phi3"): {},
    ("glm", "chatglm"): _THETA,
    ("glm", "chatglm", FUSE): _THETA,
    ("glm4", "glm4", FUSE): {},
    ("chatglm", "chatglm"): {"architectures": ["ChatGLMModel"]},
    ("gpt_oss", "gpt-oss"): {"swiglu_limit": 7.0},
    ("gpt_oss", "gpt-oss", FUSE): {"swiglu_limit": 7.0},
    ("gpt2", "gpt2"): {"edit": _drop_masks, "n_ctx": CONTEXT},
    ("gpt_neox", "gptneox", RAW_CONFIG): {"layer_norm_eps": 1e-5, "rotary_emb_base": 10_000.0},
    ("falcon-7b", "falcon"): {"num_kv_heads": 1},
    ("falcon-40b", "falcon"): {},
    ("falcon-11b", "falcon"): _THETA,
    ("bloom", "bloom"): {},
    ("mpt", "mpt"): {"architectures": ["MPTForCausalLM"]},
}


def case_id(case):
    return "".join([case[0], *case[2:]])


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """Gives a case's GGUF. All the cases that this run has selected share one process of the converter."""
    selected = [
        item.callspec.params["case"] for item in request.session.items if item.module is request.module
    ]
    files = {case: tmp_path_factory.mktemp("gguf") / "model.gguf" for case in selected}
    convert(
        [write_variant(file.with_name("original"), case[0], **OLDER.get(case, {})), file, *case[2:]]
        for case, file in files.items()
    )

    def gguf_of(case):
        assert files[case].exists(), files[case].with_suffix(".log").read_text()
        assert read_header([files[case]]).metadata["general.architecture"] == case[1]
        return files[case]

    return gguf_of


@pytest.mark.parametrize("case", CONVERTED, ids=case_id)
def test_the_gguf_gives_transformers_logits(converted, case):
    file, wanted = converted(case), stored(case[0])
    assert abs(sample(reference_logits(file)) - wanted).max() < 2e-4
    if case[0] in WITH_MTP and "--no-mtp" not in case:
        assert abs(sample(mtp_logits(file, TOKENS)) - stored(f"{case[0]}.mtp")).max() < 2e-4
    with LLM(file, weights="fp32", kv="fp32", max_context=len(TOKENS)) as llm:
        assert kl_divergence(wanted, sample(llm.logits(TOKENS))) < 1e-6


@pytest.mark.parametrize("case", OLDER, ids=case_id)
def test_an_older_familys_gguf_gives_its_originals_logits(converted, tmp_path, case):
    original = write_variant(tmp_path, case[0], **OLDER[case])
    assert abs(reference_logits(converted(case)) - reference_logits(original)).max() < 2e-4
