"""Adapters against logits stored from peft, and through every path that loads a model."""

import json
import shutil
import sys

import gguf
import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._cache import weights_folder
from corewise._checkpoints.adapter import LazyTensor, low_rank_product
from corewise._cli import main
from corewise._engine.api.loading import ModelSource
from corewise._models.convert import WeightLoader, loading
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from support import adapters
from support.adapters import CASES, PREFIX, PROJECTIONS, random_adapter, write_adapter, write_gguf_adapter
from support.families import VARIANTS, write_variant
from support.families import random_tensors as family_tensors
from support.gguf_files import WIDE, write_file, write_gguf
from support.models import BASE, kl_divergence, random_tensors, random_tokens, write_model
from support.stored_logits import TOKENS
from support.tokenizer import CHATML, VOCAB_SIZE, add_tokens, write_tokenizer

CONFIG = CASES["plain"].config
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
SHORT = TOKENS[:48]


def merged(model, lora=None):
    source = ModelSource.open(model, lora=lora)
    return checked_tensors(source.checkpoint, source.graph), source.graph


def exact(model, lora=None, tokens=SHORT):
    tensors, graph = merged(model, lora)
    return NumpyReference(tensors.read, [tokens]).run(graph.logits)


def logits(model, **options):
    with LLM(model, **options) as llm:
        return llm.logits(SHORT)


def tiny_adapter(folder, seed=0, edit=None, base=BASE, **changes):
    tensors = random_adapter(random_tensors(base), CONFIG | changes, seed)
    if edit:
        edit(tensors)
    return write_adapter(folder, CONFIG | changes, tensors)


@pytest.fixture
def adapter(tmp_path):
    return tiny_adapter(tmp_path / "adapter")


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_pefts(tmp_path, name):
    base, adapter = adapters.write_case(tmp_path, name)
    errors = [
        adapters.stored_part(exact(base, lora, TOKENS)) - adapters.stored(name) for lora in (adapter, None)
    ]
    assert abs(errors[0]).max() < 2e-4
    assert abs(errors[1]).max() > 0.05


def test_the_engine_runs_the_merged_model_in_any_format(tiny_model, adapter):
    wanted = exact(tiny_model, adapter)
    assert abs(logits(tiny_model, lora=adapter, weights="fp32", kv="fp32") - wanted).max() < 2e-4
    rounding = kl_divergence(exact(tiny_model), logits(tiny_model))
    assert kl_divergence(wanted, logits(tiny_model, lora=adapter)) < 2 * rounding
    assert kl_divergence(wanted, logits(tiny_model)) > 5 * rounding


@pytest.fixture(scope="module")
def q4_0(tmp_path_factory):
    """A GGUF, and a folder with the same values in floats."""
    folder = tmp_path_factory.mktemp("q4_0")
    return write_gguf(folder / "model.gguf", "Q4_0", twin=folder / "twin"), folder / "twin"


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_either_kind_of_adapter_fits_either_kind_of_base(q4_0, tmp_path, kind):
    config = CONFIG | {"r": 32, "target_modules": [*PROJECTIONS, "embed_tokens"]}
    tensors, to = random_adapter(random_tensors(BASE | WIDE), config), gguf.GGMLQuantizationType[kind]
    file = write_gguf_adapter(
        tmp_path / "a.gguf", tensors, 6, 4, 2, lambda each: (gguf.quantize(each, to), kind)
    )
    wanted = exact(q4_0[1], folder := write_adapter(tmp_path / "peft", config, tensors))
    assert abs(exact(q4_0[0], folder) - wanted).max() < 1e-4
    for base in q4_0:
        assert abs(exact(base, file) - wanted).max() < (1e-4 if kind == "F32" else 0.05)
    assert abs(exact(q4_0[0]) - wanted).max() > 1


def test_an_update_smaller_than_a_step_of_a_quantized_base_survives(q4_0, tmp_path):
    adapter = tiny_adapter(tmp_path, base=BASE | WIDE, lora_alpha=0.6, target_modules=PROJECTIONS[2:])
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (merged(q4_0[1], lora)[0].read(name) for lora in (None, adapter))
    assert np.median(abs(after - before)) < abs(before).max() / 8 / 10
    effect = exact(q4_0[0], adapter) - (plain := exact(q4_0[0]))
    kept = logits(q4_0[0], lora=adapter, kv="fp32") - plain
    assert 0.9 < (effect * kept).sum() / (effect**2).sum() < 1.1


@pytest.mark.parametrize(("kind", "changed", "other"), [("Q4_0", "int6", "Q4_0"), ("Q6_K", "int8", "Q6_K")])
def test_only_the_matrices_that_change_leave_the_bases_format(tmp_path, kind, changed, other):
    adapter = tiny_adapter(tmp_path / "adapter", base=BASE | WIDE, target_modules=["v_proj"])
    source = ModelSource.open(write_gguf(tmp_path / "model.gguf", kind), lora=adapter)
    specs = WeightLoader(source.checkpoint, source.graph, "auto").quant_specs
    qkv, out = (
        [specs(matrix, part.weight).format for part in matrix.parts] for matrix in source.graph.matrices[:2]
    )
    assert ([each.name for each in qkv], out[0].scheme.name) == ([changed] * 3, other)
    with pytest.raises(CorewiseError, match="already quantized"):
        WeightLoader(source.checkpoint, source.graph, "int4")


def test_experts_take_an_adapter_of_either_kind(tmp_path):
    from support.gguf_cases import write_case

    base = write_case(tmp_path / "model.gguf", "qwen3moe")
    tensors, random = merged(base)[0], np.random.default_rng(0)
    names = [name for name in tensors if ".layers.0.mlp.experts." in name and "up_proj" in name]
    outputs, inputs = tensors[names[0]].shape
    a, b = (random.standard_normal((len(names), *shape), np.float32) for shape in ((2, inputs), (outputs, 2)))
    stacks = {"blk.0.ffn_up_exps.weight.lora_a": a, "blk.0.ffn_up_exps.weight.lora_b": b}
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
    factors = {
        PREFIX + name.replace(".weight", f".lora_{letter}.weight"): stack[index]
        for index, name in enumerate(names)
        for letter, stack in (("A", a), ("B", b))
    }
    folder = write_adapter(tmp_path / "peft", CONFIG | {"lora_alpha": 4}, factors)
    for lora in (folder, write_file(tmp_path / "lora.gguf", "qwen3moe", metadata, stacks)):
        found = merged(base, lora)[0]
        for index, name in enumerate(names):
            assert np.allclose(found.read(name), tensors.read(name) + 2 * b[index] @ a[index], atol=1e-5)


def test_the_product_has_the_same_bits_in_any_order_of_summation():
    left, right = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)

    def product(order):
        factors = (LazyTensor(each.shape, each.__getitem__) for each in (left[:, order], right[order]))
        return low_rank_product(*factors, 0.3).whole()

    assert np.array_equal(product(slice(None)), product(slice(None, None, -1)))
    assert np.allclose(product(slice(None)), 0.3 * left.astype(float) @ right, atol=1e-5)


def test_the_weight_cache_keeps_the_base_and_each_adapter_apart(tmp_path, monkeypatch):
    model, loras = write_model(tmp_path / "model"), [tiny_adapter(tmp_path / f"{n}", n) for n in range(2)]
    first = [logits(model, lora=lora) for lora in (None, *loras)]
    with monkeypatch.context() as patch:
        patch.setattr(loading, "convert", lambda *_: pytest.fail("it was converted again"))
        for lora, expected in zip((None, *loras), first, strict=True):
            assert np.array_equal(logits(model, lora=lora), expected)
    assert not np.array_equal(first[1], first[2])
    shutil.copy(loras[1] / "adapter_model.safetensors", loras[0])
    assert np.array_equal(logits(model, lora=loras[0]), first[2])
    (loras[0] / "adapter_config.json").write_text(json.dumps(CONFIG | {"lora_alpha": 0}))
    assert np.array_equal(logits(model, lora=loras[0]), first[0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_merged_conversion_is_as_private_as_its_adapter(tiny_model, adapter, monkeypatch):
    monkeypatch.setattr(loading, "readers_mask", lambda files: seen.extend(files) or 0o700)
    seen, before = [], set(weights_folder().glob("*.weights"))
    logits(tiny_model, lora=adapter)
    (entry,) = set(weights_folder().glob("*.weights")) - before
    assert adapter / "adapter_model.safetensors" in seen
    assert entry.stat().st_mode & 0o077 == 0


def test_the_prompt_cache_is_not_shared_with_the_base(tiny_model, adapter, tmp_path):
    def cached_tokens(lora):
        with LLM(tiny_model, lora=lora, prompt_cache=tmp_path / "prompts") as llm:
            return llm.generate(random_tokens(300), max_tokens=1).stats.cached_tokens

    assert [cached_tokens(lora) for lora in (None, adapter, adapter)] == [0, 0, 256]


def test_new_tokens_and_the_adapters_tokenizer_reach_a_saved_file(tiny_model, tmp_path, capsys):
    def grow(tensors):
        for seed, name in enumerate(("model.embed_tokens", "lm_head")):
            table = np.random.default_rng(seed).standard_normal((VOCAB_SIZE + 1, 64), np.float32)
            tensors[f"{PREFIX}{name}.weight"] = table / 4

    adapter, saved = tiny_adapter(tmp_path / "adapter", edit=grow), tmp_path / "saved.cw"
    write_tokenizer(adapter, chat_template="<new>" + CHATML)
    add_tokens(adapter, ["<new>"], special=True)
    assert (
        main(["quantize", str(tiny_model), "--lora", str(adapter), "-o", str(saved), "--weights=fp32"]) == 0
    )
    with LLM(saved, kv="fp32") as llm:
        ids = llm.tokenize([{"role": "user", "content": "Hi"}])
        assert ids[0] == VOCAB_SIZE
        assert abs(llm.logits(ids) - exact(tiny_model, adapter, ids)).max() < 2e-4
    assert ModelSource.open(saved).checkpoint.fields("origin").get("lora") == "adapter"
    with pytest.raises(CorewiseError, match="take no adapter"):
        LLM(saved, lora=adapter)
    weights = str(adapter / "adapter_model.safetensors")
    assert main(["quantize", str(tiny_model), "--lora", str(adapter), "-o", weights, "--force"]) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_run_and_eval_apply_it(tiny_model, adapter, tmp_path, capsys):
    def result(*arguments):
        assert main([arguments[0], str(tiny_model), *map(str, arguments[1:]), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (text := tmp_path / "text").write_text("Hello world, and all who sail in it. " * 10)
    (source := tmp_path / "in.jsonl").write_text('"Hi"\n')
    files = "--input", source, "--output", tmp_path / "out.jsonl", "--temperature=0", "--max-tokens=8"
    result("run", *files, "--lora", adapter)
    with LLM(tiny_model, lora=adapter) as llm:
        expected = llm.chat([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=8)
    assert json.loads(files[3].read_text())["token_ids"] == expected.token_ids
    assert main(["run", str(tiny_model), *map(str, files)]) == 2
    assert "another model" in capsys.readouterr().err
    plain, adapted = (
        result("eval", "--text", text, "--context=64", *flags)["results"]
        for flags in ([], ["--lora", adapter])
    )
    assert all(a["perplexity"] != b["perplexity"] for a, b in zip(plain, adapted, strict=True))


def test_a_model_with_an_mtp_head_keeps_it(tmp_path):
    tensors = family_tensors(VARIANTS["qwen3_5"])
    text = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    lora = write_adapter(tmp_path / "adapter", CONFIG, random_adapter(text, CONFIG))
    found, graph = merged(write_variant(tmp_path / "base", "qwen3_5"), lora)
    assert graph.mtp
    assert len(found.changes) == sum(
        name.endswith(tuple(f".{p}.weight" for p in PROJECTIONS)) for name in text
    )


def test_an_untrained_vision_tower_is_passed_over_and_wrappers_do_not_matter(tmp_path):
    base, name = write_variant(tmp_path / "base", "gemma3"), "layers.0.self_attn.q_proj"
    shape = next(value.shape for key, value in family_tensors(VARIANTS["gemma3"]).items() if name in key)
    a, b = np.ones((1, shape[1]), np.float32), np.ones((shape[0], 1), np.float32)

    def adapted(text, tower_b):
        modules = {f"{text}.{name}": b, f"model.vision_tower.encoder.{name}": tower_b}
        tensors = {
            f"{PREFIX}{module}.lora_{letter}.weight": factor
            for module, own in modules.items()
            for letter, factor in (("A", a), ("B", own))
        }
        return exact(base, write_adapter(tmp_path / "adapter", CONFIG, tensors))

    assert np.array_equal(
        found := adapted("model.language_model", 0 * b), adapted("language_model.model", 0 * b)
    )
    assert not np.allclose(found, exact(base))
    with pytest.raises(CorewiseError, match=r"vision_tower.*no weight of the text model"):
        adapted("model.language_model", b)


def _put(name, shape, value=1.0, dtype=np.float32):
    return lambda tensors: tensors.update({name: np.full(shape, value, dtype)})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [5]}, "alora"),
        ({"target_parameters": ["experts.gate_up_proj"]}, "target_parameters"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({"base": BASE | {"num_hidden_layers": 3}}, "layers.2.*no weight"),
        ({"base": BASE | WIDE}, r"\[256, 256\].*\[64, 64\]"),
        ({"edit": dict.clear}, "no tensors"),
        ({"edit": lambda tensors: tensors.pop(f"{Q}.lora_B.weight")}, "needs"),
        ({"edit": _put(f"{Q}.lora_magnitude_vector", 64)}, "needs"),
        ({"edit": _put(f"{Q}.lora_A.weight", (5, 64))}, "no common rank"),
        ({"edit": _put(f"{Q}.lora_A.weight", (4, 64), dtype=np.int32)}, "I32"),
        ({"edit": _put(f"{Q}.lora_A.weight", (4, 64), np.nan)}, "adapter holds NaN"),
        ({"edit": _put(f"{Q}.lora_E", 4)}, "lora_E"),
        ({"edit": _put(f"{PREFIX}score.weight", (2, 64))}, "score.weight"),
        ({"edit": _put(f"{PREFIX}model.embed_tokens.weight", (400, 64))}, "resizes.*lm_head"),
    ],
)
def test_an_adapter_is_used_whole_or_refused(tiny_model, tmp_path, changes, cause):
    with pytest.raises(CorewiseError, match=cause):
        exact(tiny_model, tiny_adapter(tmp_path / "adapter", **changes))


def test_other_things_are_not_taken_for_an_adapter(tiny_model, q4_0, adapter, tmp_path):
    factors = random_adapter(random_tensors(BASE), CONFIG)
    lone = {name: tensor for name, tensor in factors.items() if "lora_A" in name}
    for lora, cause in {
        tiny_model: "no LoRA adapter",
        q4_0[0]: "not a LoRA adapter",
        tmp_path / "missing": "no folder",
        write_gguf_adapter(tmp_path / "a.gguf", factors, 6, 4, 2, architecture="qwen2"): "architecture",
        write_gguf_adapter(tmp_path / "b.gguf", lone, 6, 4, 2): "only one of the two",
        "": "lora must be",
        5: "lora must be",
    }.items():
        with pytest.raises(CorewiseError, match=cause):
            LLM(tiny_model, lora=lora)
    with pytest.raises(CorewiseError, match="lora"):
        LLM(adapter)


@pytest.mark.cluster
def test_ranks_apply_it(tiny_model, adapter):
    found = logits(tiny_model, lora=adapter, ranks=2, threads=1, weights="fp32", kv="fp32")
    assert abs(found - exact(tiny_model, adapter)).max() < 2e-4
