"""Each family's prompt for filling in the middle."""

import numpy as np
import pytest

from corewise import ContextError, CorewiseError
from corewise._text import Infiller, Tokenizer
from support.tokenizer import add_tokens, as_gguf_metadata, write_sentencepiece_tokenizer, write_tokenizer

BARS, PLAIN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<fim_prefix> <fim_suffix> <fim_middle>"
PROJECT = {"filename": "b.py", "context_files": [{"filename": "a.py", "text": "A"}]}
# A family's tokens, its prompt for the prefix P and the suffix S, and that with another file.
FAMILIES = {
    "Qwen": (
        f"{BARS} <|fim_pad|> <|repo_name|> <|file_sep|>",
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
        "<|repo_name|>project\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\n"
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
    ),
    "CodeGemma": (
        f"{BARS} <|file_separator|>",
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
        "a.py\nA<|file_separator|>b.py\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
    ),
    "Granite 4": (
        f"{BARS} <|fim_pad|> <|filename|> <|reponame|>",
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
        "<|fim_prefix|><|filename|>a.py\nA\n<|filename|>b.py\nP<|fim_suffix|>S<|fim_middle|>",
    ),
    "StarCoder": (
        f"{PLAIN} <fim_pad> <filename> <reponame>",
        "<fim_prefix>P<fim_suffix>S<fim_middle>",
        "<fim_prefix><filename>a.py\nA\n<filename>b.py\nP<fim_suffix>S<fim_middle>",
    ),
    "StarCoder2": (
        f"{PLAIN} <fim_pad> <repo_name> <file_sep>",
        "<fim_prefix>P<fim_suffix>S<fim_middle>",
        "<repo_name>project<file_sep>a.py\nA<file_sep><fim_prefix>b.py\nP<fim_suffix>S<fim_middle>",
    ),
    "DeepSeek": (
        "<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜> <|EOT|>",
        "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
        "<｜fim▁begin｜># a.py\nA\n# b.py\nP<｜fim▁hole｜>S<｜fim▁end｜>",
    ),
    "GLM": (
        "<|code_prefix|> <|code_middle|> <|code_suffix|>",
        "<|code_prefix|>P<|code_suffix|>S<|code_middle|>",
        "<|code_prefix|># a.py\nA\n# b.py\nP<|code_suffix|>S<|code_middle|>",
    ),
    "CodeLlama": (
        "▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>",
        "<s> <PRE> P <SUF>S <MID>",
        "<s> <PRE> # a.py\nA\n# b.py\nP <SUF>S <MID>",
    ),
    "Codestral": (
        "[PREFIX] [MIDDLE] [SUFFIX]",
        "<s>[SUFFIX]S[PREFIX] P",
        "<s>[SUFFIX]S[PREFIX] +++++ a.py\nA\n\n+++++ b.py\nP",
    ),
}


def tokenizer_of(folder, family):
    (write_sentencepiece_tokenizer if FAMILIES[family][1].startswith("<s>") else write_tokenizer)(folder)
    add_tokens(folder, FAMILIES[family][0].split(), special=family != "Qwen")
    return Tokenizer.load(folder)


def spelled(tokenizer, prefix="P", suffix="S", **keywords):
    ids = Infiller.of(tokenizer).encode(prefix, suffix=suffix, limit=1000, **keywords)
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_is_in_the_trained_form(tmp_path, family):
    tokenizer, (tokens, alone, project) = tokenizer_of(tmp_path, family), FAMILIES[family]
    assert (spelled(tokenizer), spelled(tokenizer, **PROJECT)) == (alone, project)
    assert Infiller.of(tokenizer).stop_token_ids >= set(tokenizer.ids_of(tokens.split()))


@pytest.mark.parametrize("family", FAMILIES)
def test_code_that_names_the_tokens_stays_text(tmp_path, family):
    tokenizer, tokens = tokenizer_of(tmp_path, family), FAMILIES[family][0]

    def control_tokens(text):
        files = [{"filename": text, "text": text}]
        ids = Infiller.of(tokenizer).encode(text, suffix=text, filename=text, context_files=files, limit=2000)
        return [
            token for token in ids if token in {*tokenizer.control_ids, *tokenizer.ids_of(tokens.split())}
        ]

    assert control_tokens(f"a {tokens} <|endoftext|></s>") == control_tokens("a")


def test_either_side_may_be_empty(tmp_path):
    assert spelled(tokenizer_of(tmp_path, "CodeLlama"), "", "") == "<s> <PRE> <SUF> <MID>"


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_may_name_tokens_of_its_own(tmp_path, keys):
    write_tokenizer(tmp_path)
    metadata = as_gguf_metadata(tmp_path)
    assert Infiller.of(Tokenizer.load(metadata)) is None

    def naming(*tokens):
        ids = {f"tokenizer.ggml.{key}_token_id": 320 + index for index, key in enumerate(keys)}
        types = np.append(metadata["tokenizer.ggml.token_type"], [3] * len(tokens))
        more = {"tokens": [*metadata["tokenizer.ggml.tokens"], *tokens], "token_type": types}
        return Tokenizer.load(metadata | ids | {f"tokenizer.ggml.{key}": each for key, each in more.items()})

    assert spelled(naming("<a>", "<b>", "<c>")) == "<a>P<b>S<c>"
    assert spelled(naming("[PREFIX]", "[SUFFIX]", "[MIDDLE]")) == "[SUFFIX]S[PREFIX]P"
    assert Infiller.of(naming("<unused60>", "<unused62>", "<unused61>")) is None
    assert Infiller.of(naming("<a>", "<b>")) is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prefix": [1]}, "A prompt with a suffix must be a string"),
        ({"suffix": 1}, "suffix must be a string"),
        ({"suffix": "\ud800"}, "lone surrogate"),
        ({"filename": 1}, "filename must be a string"),
        ({"context_files": "a.py"}, "context_files must be a list"),
        ({"context_files": ["a.py"]}, r"context_files\[0\] must be an object"),
        ({"context_files": [{"filename": "a.py"}]}, r"context_files\[0\].text must be a string"),
    ],
)
def test_bad_requests(tmp_path, keywords, message):
    with pytest.raises(CorewiseError, match=message):
        spelled(tokenizer_of(tmp_path, "Qwen"), **keywords)


def test_files_past_the_context_are_refused_and_never_cut(tmp_path):
    with pytest.raises(ContextError, match="the context holds 1,000"):
        spelled(tokenizer_of(tmp_path, "Qwen"), context_files=[{"text": "a"}] * 10_000)
