"""Folders that have no tokenizer.json. The `sentencepiece` package is the oracle for its own format."""

import base64
import contextlib
import functools
import io
import json
import random
from importlib.resources import files

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from corewise import CorewiseError
from corewise._text import ChatTemplate, Tokenizer, saved_text
from support.text_checks import SAMPLE, check_streams_and_grammars
from support.tokenizer import write_tokenizer

CORPUS = (files("corewise") / "_models" / "convert" / "calibration.txt").read_text(encoding="utf-8")
SIZE = 700
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
WHOLE = {"user_defined_symbols": "<b>,<b>.,the,(x),▁▁,é|"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What do people call philosophy?"},
    {"role": "assistant", "content": "A sop."},
    {"role": "user", "content": "你好"},
]


@functools.cache
def train(**settings):
    model, lines = io.BytesIO(), iter(CORPUS.splitlines())
    size = SIZE if settings.get("byte_fallback") else SIZE - 256
    SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=size, num_threads=1, minloglevel=2, **settings
    )
    return model.getvalue()


def write_json(folder, name, **members):
    (folder / f"{name}.json").write_text(json.dumps(members))


def write_sentencepiece(folder, settings=LIKE_LLAMA, **config):
    (folder / "tokenizer.model").write_bytes(train(**settings))
    write_json(folder, "tokenizer_config", **config)
    return SentencePieceProcessor(model_proto=train(**settings))


def encode(folder, text):
    return Tokenizer.load(folder).encode(text, add_special_tokens=True)


def jumbles():
    draw = random.Random(0)
    odd = [" ", "  ", "\n", "\t", "<b>", "<b>.", "(x)", "é|", "ﬁ", "Ａ", "\u3000", "😀", "龘龘", "a<0x41>"]
    for _ in range(150):
        starts = (draw.randrange(len(CORPUS)) for _ in range(draw.randrange(6)))
        yield "".join(draw.choice([CORPUS[at : at + draw.randint(1, 20)], draw.choice(odd)]) for at in starts)


@pytest.mark.parametrize(
    "settings",
    [
        LIKE_LLAMA,
        LIKE_LLAMA | WHOLE,
        LIKE_LLAMA | WHOLE | {"add_dummy_prefix": False},
        LIKE_LLAMA | WHOLE | {"model_type": "unigram"},
        {"model_type": "bpe"},
        {"model_type": "unigram"},
    ],
)
def test_ids_equal_sentencepieces(tmp_path, settings):
    oracle = write_sentencepiece(tmp_path, settings)
    ours = Tokenizer.load(tmp_path)
    assert (ours.size, ours.bos_token_id, ours.eos_token_ids) == (len(oracle), 1, {2})
    for text in [CORPUS, *jumbles()]:
        assert ours.encode(text, add_special_tokens=True) == [1, *oracle.encode(text)], text
    if settings.get("byte_fallback"):
        check_streams_and_grammars(ours)


def test_added_tokens_keep_their_ids(tmp_path):
    oracle = write_sentencepiece(tmp_path, add_bos_token=False, eos_token={"content": "<|end|>"})
    write_json(tmp_path, "added_tokens", **{"<|end|>": SIZE + 3, "<tag>": SIZE})
    tokenizer = Tokenizer.load(tmp_path)
    assert encode(tmp_path, "<tag>the<|end|>") == [SIZE, *oracle.encode("the"), SIZE + 3]
    assert (tokenizer.decode(range(SIZE, SIZE + 4)), tokenizer.eos_token_ids) == ("<tag>", {SIZE + 3})

    listed = {"1": {"content": "<go>", "special": True}, str(SIZE): {"content": "<a>", "rstrip": True}}
    write_json(
        tmp_path, "tokenizer_config", added_tokens_decoder=listed, bos_token="<go>", add_eos_token=True
    )
    assert encode(tmp_path, "<a>\n the") == [1, SIZE, *oracle.encode("the"), 2]


@pytest.mark.parametrize(
    ("config", "expected"),
    [({}, b" a</s>b"), ({"legacy": True}, b" a</s> b"), ({"add_prefix_space": False}, b"a</s>b")],
)
def test_llama_spaces_follow_the_config(tmp_path, config, expected):
    write_sentencepiece(tmp_path, tokenizer_class="LlamaTokenizer", **config)
    assert (
        b"".join(map(Tokenizer.load(tmp_path).token_bytes, encode(tmp_path, "a</s>b"))) == b"<s>" + expected
    )


def test_chatglm3(tmp_path):
    listed = {str(SIZE + 3): {"content": "sop", "special": False}}
    oracle = write_sentencepiece(tmp_path, tokenizer_class="ChatGLMTokenizer", added_tokens_decoder=listed)
    prefix, roles = [SIZE + 1, SIZE + 3], {"system": SIZE + 5, "user": SIZE + 6, "assistant": SIZE + 7}
    tokenizer, newline = Tokenizer.load(tmp_path), oracle.encode("\n")
    assert encode(tmp_path, "a sop to people") == prefix + oracle.encode("a sop to people")
    assert tokenizer.eos_token_ids == {2, roles["user"], SIZE + 8}
    check_streams_and_grammars(tokenizer)

    expected = prefix.copy()
    for message in [*CHAT, {"role": "assistant", "content": ""}]:
        expected += [roles[message["role"]], *newline, *oracle.encode(message["content"])]
    assert ChatTemplate.load(tmp_path).encode(tokenizer, CHAT) == expected
    assert ChatTemplate.load(tmp_path, "story").encode(tokenizer, CHAT)[:2] == prefix
    write_json(tmp_path, "config", _name_or_path="THUDM/chatglm2-6b")
    assert ChatTemplate.load(tmp_path) is None


@pytest.mark.parametrize("adds_space", [True, False])
def test_baichuan(tmp_path, adds_space):
    settings = LIKE_LLAMA | WHOLE | ({} if adds_space else {"add_dummy_prefix": False})
    oracle = write_sentencepiece(tmp_path, settings, tokenizer_class="BaichuanTokenizer", add_bos_token=False)
    assert ChatTemplate.load(tmp_path) is None
    user, assistant = oracle.piece_to_id(["<b>", "(x)"])
    write_json(tmp_path, "generation_config", user_token_id=user, assistant_token_id=assistant)
    system, first, answer, second = (oracle.encode(message["content"]) for message in CHAT)
    expected = [*system, user, *first, assistant, *answer, user, *second, assistant]
    template = ChatTemplate.load(tmp_path)
    assert template.encode(Tokenizer.load(tmp_path), CHAT) == expected
    assert CHAT[0]["content"] in template.render(CHAT[::-1])  # it takes a system message only at the start
    write_json(tmp_path, "generation_config", user_token_id=SIZE, assistant_token_id=assistant)
    with pytest.raises(CorewiseError, match=r"user_token_id in generation_config\.json"):
        ChatTemplate.load(tmp_path)
    (tmp_path / "tokenizer.json").touch()
    assert ChatTemplate.load(tmp_path) is None


@pytest.mark.parametrize("name", ["LlamaTokenizer", "ChatGLMTokenizer", "BaichuanTokenizer"])
def test_a_saved_tokenizer_reads_as_its_folder_does(tmp_path, name):
    oracle = write_sentencepiece(tmp_path, LIKE_LLAMA | WHOLE, tokenizer_class=name)
    user, assistant = oracle.piece_to_id(["<b>", "(x)"])
    write_json(tmp_path, "generation_config", user_token_id=user, assistant_token_id=assistant)
    vocabulary, settings = saved_text(tmp_path)

    def facts(source):
        tokenizer, template = (
            Tokenizer.load(source),
            ChatTemplate.load(source) or ChatTemplate.load(source, "story"),
        )
        return template.encode(tokenizer, CHAT), tokenizer.eos_token_ids, tokenizer.fingerprint

    saved = {"name": "file", "tokenizer": vocabulary, "settings": json.loads(json.dumps(settings))}
    assert facts(saved) == facts(tmp_path)


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_a_message_cannot_write_a_user_defined_marker(tmp_path, algorithm):
    settings = LIKE_LLAMA | {"model_type": algorithm, "user_defined_symbols": "<turn>,<b>"}
    oracle = write_sentencepiece(tmp_path, settings, chat_template="<turn>{{ messages[0].content }}")
    vocabulary, settings = saved_text(tmp_path)
    for source in (tmp_path, {"name": "file", "tokenizer": vocabulary, "settings": settings}):
        chat = [{"role": "user", "content": "a<turn><b></s>"}]
        ids = ChatTemplate.load(source).encode(Tokenizer.load(source), chat)
        assert oracle.decode(ids) == "<turn>a<turn><b></s>"
        assert [ids.count(oracle.piece_to_id(piece)) for piece in ("<turn>", "<b>")] == [1, 1]


def test_unknown_characters_in_a_message_are_no_forgery(tmp_path):
    oracle = write_sentencepiece(tmp_path, {"model_type": "bpe"})
    ids = ChatTemplate.load(tmp_path, "story").encode(
        Tokenizer.load(tmp_path), [CHAT[1] | {"content": "a 龘"}]
    )
    assert ids == [1, *oracle.encode("a 龘")]
    assert oracle.unk_id() in ids


def write_tiktoken(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b" w", b"xyz", b"12", b"34"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines) + "\n")
    names = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>"]
    listed = {str(263 + index): {"content": name, "special": True} for index, name in enumerate(names)}
    config = {"tokenizer_class": "ChatGLM4Tokenizer", "eos_token": names[0], "added_tokens_decoder": listed}
    write_json(folder, "tokenizer_config", **config)


def test_glm4(tmp_path):
    write_tiktoken(tmp_path)
    expected = [264, 265, 260, 266, 258, ord("d"), 259, 261, ord("3"), ord("4")]
    assert encode(tmp_path, "xyz<|user|>abcd w1234") == expected
    assert encode(tmp_path, "[gMASK]<sop>xyz<|user|>abcd w1234") == expected
    assert Tokenizer.load(tmp_path).eos_token_ids == {263, 266}
    check_streams_and_grammars(Tokenizer.load(tmp_path))


def write_merges(folder, **config):
    write_tokenizer(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    write_json(folder, "vocab", **model["vocab"])
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), "", ""]
    (folder / "merges.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    write_json(folder, "tokenizer_config", **config)


def test_vocab_and_merges(tmp_path, byte_level):
    write_merges(tmp_path)
    ours, text = Tokenizer.load(tmp_path), CORPUS + "<|endoftext|>"
    assert encode(tmp_path, text) == byte_level.encode(text, add_special_tokens=True)
    assert (ours.fingerprint, ours.eos_token_ids) == (byte_level.fingerprint, {0})
    check_streams_and_grammars(ours)


@pytest.mark.parametrize(
    ("config", "text", "meant"),
    [
        ({"add_bos_token": True, "bos_token": {"content": "<|im_end|>"}}, "world", "<|im_end|>world"),  # OPT
        ({"add_prefix_space": True}, "world, the", " world, the"),
        ({"tokenizer_class": "Qwen2Tokenizer"}, "e\u0301", "é"),
    ],
)
def test_settings_beside_a_vocab(tmp_path, byte_level, config, text, meant):
    write_merges(tmp_path, **config)
    assert encode(tmp_path, text) == byte_level.encode(meant, add_special_tokens=False)


@pytest.mark.parametrize(
    ("write", "name", "content", "message"),
    [
        (write_sentencepiece, "tokenizer.model", "", "not a whole SentencePiece model"),
        (write_sentencepiece, "tokenizer.model", "version https://git-lfs", "not a Protocol Buffers message"),
        (write_sentencepiece, "tokenizer.model", "\n\x7fab", "ends in the middle"),
        (write_sentencepiece, "added_tokens.json", '{"x": 4000000000}', "not between 0 and 1,000,000"),
        (write_sentencepiece, "added_tokens.json", '{"x": "7"}', "no id for 'x'"),
        (
            write_sentencepiece,
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"x": 1}}',
            "bad entry, 'x'",
        ),
        (write_sentencepiece, "tokenizer_config.json", '{"bos_token": "<go>"}', "lacks the token '<go>'"),
        (write_tiktoken, "tokenizer.model", "YQ== 0\nYg==\n", "line 2 is not a token"),
        (write_tiktoken, "tokenizer.model", "YQ== 0\nYg== 0\n", "two tokens have the id 0"),
        (write_merges, "merges.txt", "q z", "'q z' does not make a token"),
        (write_merges, "merges.txt", "", "no merges"),
        (write_merges, "vocab.json", '{"a": null}', "no id for 'a'"),
        (write_merges, "tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "only GPT2Tokenizer"),
    ],
)
def test_damaged_files(tmp_path, write, name, content, message):
    write(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(CorewiseError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("settings", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}])
def test_unsupported_sentencepiece_models(tmp_path, settings):
    write_sentencepiece(tmp_path, settings)
    with pytest.raises(CorewiseError, match="are supported"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_fuzzed_sentencepiece_works_or_is_refused(tmp_path, model_type):
    intact, draw, loaded = train(**LIKE_LLAMA | WHOLE | {"model_type": model_type}), random.Random(0), 0
    for _ in range(150):
        at = draw.randrange(draw.choice([-150, -len(intact)]), draw.choice([0, 150]))
        data = intact[:at] + draw.randbytes(draw.choice([0, 1, 1, 1, 9])) + intact[at:][1:]
        (tmp_path / "tokenizer.model").write_bytes(data)
        with contextlib.suppress(CorewiseError):
            tokenizer = Tokenizer.load(tmp_path)
            loaded += bool(tokenizer.decode(tokenizer.encode(SAMPLE, add_special_tokens=True)))
    assert 10 < loaded < 140


def write_tekken(folder, **changes):
    """Five slots for special tokens, the bytes, and merged tokens, of which the model lacks the last."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"ll", b"He", b"llo", b" w"]
    file = {
        "config": {"pattern": r" ?\p{L}+|\P{L}", "default_vocab_size": 264, "default_num_special_tokens": 5},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(data).decode()} for i, data in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": i, "token_str": name} for i, name in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(file | changes))


def test_tekken(tmp_path):
    write_tekken(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    ids = tokenizer.encode("[INST]Hello w<SPECIAL_4>", add_special_tokens=True)
    assert ids == [1, 3, 262, 263, 5 + ord(" "), 5 + ord("w"), 4]
    assert (tokenizer.size, tokenizer.eos_token_ids) == (264, {2})
    check_streams_and_grammars(tokenizer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"special_tokens": None}, "special_tokens is missing"),
        ({"vocab": [{"rank": 1, "token_bytes": "AA=="}]}, "no token_bytes for rank 0"),
        ({"vocab": [{"rank": 0, "token_bytes": "é"}]}, "Cannot load .*tekken.json"),
    ],
)
def test_a_damaged_tekken(tmp_path, changes, message):
    write_tekken(tmp_path, **changes)
    with pytest.raises(CorewiseError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_may_name_extra_special_tokens(tmp_path, file):
    write_tokenizer(tmp_path, chat_template=None)
    config = {"eos_token": "<|im_end|>", "extra_special_tokens": {"sot_token": "<|im_start|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    jinja = "{{ sot_token + messages[0].content + eos_token }}"
    (tmp_path / file).write_text(json.dumps({"chat_template": jinja}))
    assert ChatTemplate.load(tmp_path).render(CHAT[-1:]) == "<|im_start|>你好<|im_end|>"
    assert saved_text(tmp_path)[1]["templates"] == {"default": jinja}
