"""Each option is declared once, and reaches Python, the command line and the server from there."""

import inspect
import subprocess
import sys
from dataclasses import fields

import pytest

from corewise import LLM
from corewise._cli.flags import ModelFlags, SamplingFlags
from corewise._engine.config import ENGINE_OPTIONS, KV_TYPES, WEIGHT_FORMATS, EngineConfig
from corewise._engine.request_options import INFILL_OPTIONS, REQUEST_OPTIONS, Keywords
from corewise._kernels import KV_FORMATS
from corewise._kernels.formats import WEIGHTS
from corewise._server.openai.chat import ChatRequest
from support import option_tables


def test_the_choices_are_the_formats_that_the_kernels_have():
    assert (set(WEIGHT_FORMATS), set(KV_TYPES)) == (set(WEIGHTS), set(KV_FORMATS))


def test_every_option_of_a_model_is_a_keyword_and_a_flag():
    names = {"model", *ENGINE_OPTIONS}
    assert {field.name for field in fields(EngineConfig)} == names
    assert set(inspect.signature(LLM).parameters) == {field.name for field in fields(ModelFlags)} == names
    assert inspect.signature(LLM).parameters["max_batch_tokens"].default == 512


def test_every_option_of_a_request_is_a_flag_and_a_field():
    assert set(REQUEST_OPTIONS) == set(Keywords.__annotations__)
    assert {field.name for field in fields(SamplingFlags)} == {"n", "tools", *REQUEST_OPTIONS}
    for_completions = {"prompt_logprobs", *INFILL_OPTIONS}
    assert REQUEST_OPTIONS.keys() - ChatRequest.model_fields.keys() == for_completions


def test_values_become_plain():
    config = EngineConfig("m", kv_memory="2KiB", cores=[3, 1, 2], numa=0, speculate=0, max_batch_tokens=8)
    assert (config.kv_bytes, config.cores, config.numa, config.speculate) == (2048, "1-3", "0", "off")
    assert config.limits.max_sequences == 8
    assert EngineConfig(**config.as_dict()) == config


def test_an_unknown_keyword_is_refused_before_any_file_is_opened():
    with pytest.raises(TypeError, match="max_contest"):
        LLM("nowhere", max_contest=9)


def test_the_declarations_import_no_numpy():
    code = (
        "import sys, corewise._engine.config, corewise._engine.request_options; exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_docs_tables_are_current():
    """`python -m support.option_tables` writes them again."""
    page = option_tables.PAGE.read_text("utf-8")
    assert option_tables.filled(page) == page
