"""A saved file is the model that it was made from, or else it is refused."""

import json
import mmap
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from corewise import LLM, CorewiseError
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._kernels.formats import FP32, INT8
from corewise._models.convert import WeightLoader, conversion, saving
from corewise._models.convert.mixed_precision import choose_quant_specs
from corewise._models.families import FAMILIES, record
from corewise._models.graph import QuantSpec
from corewise._models.graph.weights import weight_layout
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import ChatTemplate
from support import families
from support.families import VARIANTS, write_variant
from support.models import write_model
from support.saved_files import TOKENS, join, logits, save, split
from support.tokenizer import write_sentencepiece_tokenizer

CHAT = [{"role": "user", "content": "Hello world"}]
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    return save(tiny_model, tmp_path_factory.mktemp("saved") / "tiny.bin")


def weights_of(name, recipe="auto"):
    model = ModelSource.open(name)
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        return WeightLoader(model.checkpoint, model.graph, recipe).load(model.tokenizer, team)


def bytes_of(weights):
    return {name: array.tobytes() for name, array in weights.arrays.items()}


def test_logits_equal_those_of_quantizing_at_load(saved, llm):
    assert np.array_equal(logits(saved), llm.logits(TOKENS))


@pytest.mark.parametrize("variant", ["gpt_oss", "bloom"])
def test_mixtures_biases_and_fused_tensors(tmp_path, variant):
    folder = write_variant(tmp_path / variant, variant)
    path = save(folder, tmp_path / "file", "fp32")
    settings = {"weights": "fp32", "kv": "fp32", "max_context": len(families.TOKENS)}
    assert np.array_equal(logits(path, **settings), logits(folder, **settings))
    assert bytes_of(weights_of(path)) == bytes_of(weights_of(folder, "fp32"))


def test_every_family_can_be_described():
    for name, config in VARIANTS.items():
        graph = record(PretrainedConfig.parse(ConfigReader(config, name), FAMILIES))
        _, quant_specs = choose_quant_specs("int4", graph, None)
        described = saving.manifest(graph, quant_specs)
        assert json.loads(json.dumps(described)) == described
        named = {array.partition(":")[0] for array in weight_layout(graph, quant_specs)}
        assert named == {*described["vectors"], *described["matrices"]}


def test_the_parts_of_one_product_may_differ_in_format(tiny_model, tmp_path):
    def quant_specs(matrix, weight):
        return QuantSpec(FP32 if "k_proj" in weight.name else INT8)

    model = ModelSource.open(path := save(tiny_model, tmp_path / "file", "mixed", quant_specs=quant_specs))
    pieces = weights_of(path).pieces(model.graph.stacks[0])
    assert [piece.format for piece in pieces] == [INT8, FP32, INT8]


def test_text_and_settings_survive_without_the_source(tmp_path):
    folder = write_model(tmp_path / "model")
    write_sentencepiece_tokenizer(folder, tokenizer_class="LlamaTokenizer", legacy=False)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7], "do_sample": false, "top_k": 5}')

    def facts(name):
        model = ModelSource.open(name)
        ids = ChatTemplate.load(model.checkpoint.text).encode(model.tokenizer, CHAT)
        words = model.tokenizer.encode("</s>Hello é", add_special_tokens=True)
        return ids, words, model.tokenizer.fingerprint, model.checkpoint.generation, logits(name).tobytes()

    path, expected = save(folder, tmp_path / "file"), facts(folder)
    shutil.rmtree(folder)
    assert facts(path) == expected


def test_nothing_private_is_saved(tmp_path):
    extra = {"logs": ["/home/secret"], "api_keys": ["secret"], "tokens": {"hub": "hf_secret"}}
    folder = write_model(tmp_path / "model", _name_or_path="C:\\secret", extra=extra)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"use_auth_token": "hf_secret", "token": "hf_secret", "name_or_path": "/home/secret"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    data = save(folder, tmp_path / "file").read_bytes()
    assert b"secret" not in data
    assert tmp_path.name.encode() not in data
    assert split(data)[0]["__metadata__"]["origin"] == {"source": "model", "revision": None, "recipe": "int4"}


def test_the_safetensors_library_reads_it(saved):
    with safe_open(saved, "np") as file:
        assert file.metadata()["version"] == "1"
        assert json.loads(file.get_tensor("tokenizer.json").tobytes())["model"]["type"] == "BPE"
        for name, array in weights_of(saved).arrays.items():
            assert np.array_equal(file.get_tensor(name), array)


def test_any_suffix_any_place_and_as_a_draft(saved, llm, tiny_model, tmp_path):
    fingerprint = ModelSource.open(saved).checkpoint.fingerprint
    for name in ("a.gguf", "b", "model.safetensors"):
        shutil.copy(saved, tmp_path / name)
        for spelling in (tmp_path / name, f"{tmp_path}/{name}", f"{tmp_path}:{name}"):
            assert ModelSource.open(spelling).checkpoint.fingerprint == fingerprint
    with pytest.raises(CorewiseError, match="neither a GGUF nor an intact file"):
        ModelSource.open(f"{tiny_model}:model.safetensors")
    with LLM(tiny_model, draft=saved, threads=1) as drafted:
        outputs = [each.chat(CHAT, temperature=0, max_tokens=6).token_ids for each in (drafted, llm)]
    assert outputs[0] == outputs[1]


def test_only_its_own_recipe_may_be_named(saved):
    assert bytes_of(weights_of(saved, "int4")) == bytes_of(weights_of(saved))
    with pytest.raises(CorewiseError, match='saved as "int4", so it cannot run as int8'):
        LLM(saved, weights="int8")


def test_a_running_model_outlives_the_replacement_of_its_file(saved, llm, tmp_path):
    path = Path(shutil.copy(saved, tmp_path))
    with LLM(path, threads=1) as running:
        save(write_model(tmp_path / "other", seed=1), path, replace=True)
        assert np.array_equal(running.logits(TOKENS), llm.logits(TOKENS))


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:30], "intact file"),
        (lambda data: data + b"\0", "its header accounts for"),
        (lambda data: flip(data, len(data) // 2), "weights do not match their checksum"),
        (lambda data: flip(data, len(data) - 200), "tokenizer does not match its checksum"),
        (lambda data: data.replace(b"1000.0", b"2000.0"), "header does not match its checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"', 1), "version 2 .* Upgrade corewise"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"0"', 1), "damaged"),
    ],
)
def test_damage_is_refused_by_name(saved, tmp_path, damage, message):
    (tmp_path / "hurt.bin").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(CorewiseError, match=rf"hurt\.bin.*{message}"):
        weights_of(tmp_path / "hurt.bin")


def test_no_change_to_the_header_goes_unnoticed(saved, tmp_path):
    data = saved.read_bytes()
    for place in [*range(130), *range(130, 8 + int.from_bytes(data[:8], "little"), 97)]:
        (tmp_path / "hurt.bin").write_bytes(flip(data, place))
        with pytest.raises(CorewiseError, match=r"hurt\.bin"):
            ModelSource.open(tmp_path / "hurt.bin")


def misalign(header):
    header["model.norm.weight:values"]["shape"][0] -= 1
    header["model.norm.weight:values"]["data_offsets"][0] += 4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header[f"{DOWN}:scales"].update(dtype="I32"), "is I32 .* implies F32"),
        (lambda header, _: header[f"{DOWN}:scales"]["shape"].reverse(), "its config implies"),
        (lambda header, _: header.pop(f"{DOWN}:channels"), "lacks the tensor"),
        (lambda header, _: misalign(header), "whole cache lines"),
        (lambda header, _: header.update({f"{DOWN}:order": header.pop("tokenizer.json")}), "no tokenizer"),
        (lambda _, meta: meta["config"].update(vocab_size=4096), "does not hold .*embed_tokens"),
        (lambda _, meta: meta["config"].update(num_hidden_layers=3), "does not hold .*layers.2"),
        (lambda _, meta: meta["config"].update(num_hidden_layers=1), "does not hold .*layers.1"),
        (lambda _, meta: meta["matrices"][DOWN].update(format="int7"), "does not know. Upgrade"),
        (lambda _, meta: meta["matrices"][DOWN].update(format="int8"), "its config implies"),
        (lambda _, meta: meta["matrices"][DOWN].update(rotation=16), "does not hold .*down_proj"),
        (lambda _, meta: meta["matrices"][DOWN].update(parts=7), "does not hold .*down_proj"),
        (
            lambda _, meta: meta["matrices"]["model.layers.0.self_attn.q_proj.weight"]["parts"].reverse(),
            "hold",
        ),
        (lambda _, meta: meta["matrices"]["model.embed_tokens.weight"].update(format="int4"), "implies"),
        (lambda _, meta: meta.pop("config"), "not a whole model"),
        (lambda _, meta: meta["text"].update(ends=[1]), "settings are incomplete"),
        (lambda _, meta: meta["text"].update(replace=["", "a"]), "not a pair"),
        (lambda _, meta: meta["text"].update(templates={"default": 1}), "chat template .* is damaged"),
    ],
)
def test_a_wrong_file_with_right_checksums_reaches_no_kernel(saved, tmp_path, edit, message):
    header, data = split(saved.read_bytes())
    edit(header, header["__metadata__"])
    (tmp_path / "wrong.bin").write_bytes(join(header, data))
    with pytest.raises(CorewiseError, match=message) as refusal:
        LLM(tmp_path / "wrong.bin", threads=1)
    assert "wrong.bin" in str(refusal.value)


def test_an_order_of_inputs_has_no_place(saved, tmp_path):
    header, data = split(saved.read_bytes())
    header[f"{DOWN}:order"] = {"dtype": "I32", "shape": [1, 96], "data_offsets": [len(data), len(data) + 384]}
    (tmp_path / "file").write_bytes(join(header, data + b"\x7f" * 384))
    with pytest.raises(CorewiseError, match="no place for the tensor"):
        weights_of(tmp_path / "file")


def test_a_router_of_nans_chooses_no_expert_that_is_not_there(tmp_path):
    path = save(write_variant(tmp_path / "model", "gpt_oss"), tmp_path / "file", "fp32")
    header, data = split(path.read_bytes())
    begin, end = header["model.layers.0.mlp.router.weight:codes"]["data_offsets"]
    data[begin:end] = b"\xff" * (end - begin)
    path.write_bytes(join(header, data))
    assert np.isfinite(logits(path, kv="fp32", max_context=len(families.TOKENS))).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    resident, pack = [], conversion.pack_matrix

    def watched(*arguments):
        pack(*arguments)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)

    monkeypatch.setattr(conversion, "pack_matrix", watched)
    path = save(write_model(tmp_path / "model", num_hidden_layers=60), tmp_path / "file", "fp32")
    assert max(resident[8:-1]) - resident[8] < path.stat().st_size / 4  # by then its kernels are loaded
