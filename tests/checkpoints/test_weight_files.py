import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from corewise import CorewiseError
from corewise._checkpoints.packed import Quantization, declared_quantization
from corewise._checkpoints.source import LocalFolder
from corewise._checkpoints.weight_files import WeightFiles
from corewise._checks import ConfigReader
from support.pytorch_files import save_state_dict
from support.quantized_models import write_quantized

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
DOWN = "model.layers.0.mlp.down_proj.weight"


class Published:
    """A source whose files reach its folder only when they are fetched."""

    def __init__(self, folder, files):
        self.folder, self.files, self.fetched = folder, files, []

    def has(self, name):
        return name in self.files

    def fetch(self, names):
        self.fetched += names
        for name in names:
            (self.folder / name).write_text(json.dumps(self.files[name]))

    def identify(self, names):
        return "commit"


def find(source, **config):
    return WeightFiles("model", source, ConfigReader(config, "config.json"))


def index(*shards):
    return {"weight_map": {f"tensor {i}": shard for i, shard in enumerate(shards)}}


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"model.safetensors": 0, "model.safetensors.index.json": 0}, ["model.safetensors"]),
        ({"pytorch_model.bin": 0, "model.safetensors.index.json": index("a.safetensors")}, ["a.safetensors"]),
        ({"pytorch_model.bin": 0}, ["pytorch_model.bin"]),
        ({"pytorch_model.bin.index.json": index("b.bin", "a.bin", "b.bin")}, ["a.bin", "b.bin"]),
        ({"gptq_model-4bit-128g.safetensors": 0, "quantize_config.json": GPTQ}, None),
        ({"gptq_model-3bit--1g.bin": 0, "quantize_config.json": {"bits": 3}}, None),
        ({"own.safetensors": 0, "quantize_config.json": GPTQ | {"model_file_base_name": "own"}}, None),
        ({"pytorch_model.bin": 0, "quant_config.json": {"w_bit": 4, "version": "GEMM"}}, None),
    ],
)
def test_weights_are_found_but_not_fetched(tmp_path, files, names):
    found = find(source := Published(tmp_path, files))
    assert found.names == (names or list(files)[:1])
    assert bool(found.quantization) == (names is None)
    assert all(name.endswith(".json") for name in source.fetched)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": 0}, "has neither model.safetensors nor pytorch_model.bin"),
        ({"pytorch_model.bin.index.json": index("../a.bin")}, r"must be \.bin files beside it"),
        ({"model.safetensors.index.json": index("a.bin")}, r"must be \.safetensors files beside it"),
        ({"quantize_config.json": GPTQ | {"model_file_base_name": "../a"}}, "a file beside it"),
    ],
)
def test_weights_that_cannot_be_found(tmp_path, files, message):
    with pytest.raises(CorewiseError, match=message):
        find(Published(tmp_path, files))


@pytest.mark.parametrize(
    ("settings", "meaning"),
    [
        (None, None),
        (GPTQ, Quantization("gptq", 4, 128, is_symmetric=True)),
        (GPTQ | {"sym": False, "desc_act": True}, Quantization("gptq", 4, 128, is_act_order=True)),
        (GPTQ | {"sym": False, "desc_act": True, "static_groups": True}, Quantization("gptq", 4, 128)),
        (GPTQ | {"sym": False, "format": "gptq_v2", "pack_dtype": "int32"}, Quantization("gptq_v2", 4, 128)),
        (AWQ | {"version": "GEMM", "backend": "autoawq"}, Quantization("awq", 4, 128)),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, Quantization("mxfp4")),
    ],
)
def test_settings(settings, meaning):
    assert declared_quantization(ConfigReader({"quantization_config": settings}, "config.json")) == meaning


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"compression_config": {"format": "int-quantized"}}, "compression_config: quant_method is missing"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "quantization is"),
        ({"quantization_bit": 4}, "quantization_bit is 4"),
        *(
            ({"quantization_config": settings}, message)
            for settings, message in [
                ("gptq", "must be an object"),
                ({"load_in_4bit": True}, "quant_method is missing"),
                ({"quant_method": "bitsandbytes"}, '"bitsandbytes", and corewise does not.*It reads GPTQ'),
                (GPTQ | {"bits": 5}, "bits is 5"),
                (GPTQ | {"bits": None}, "bits is missing"),
                (GPTQ | {"group_size": 48}, "-1 or a multiple of 32"),
                (GPTQ | {"group_size": 0}, "-1 or a multiple of 32"),
                (GPTQ | {"checkpoint_format": "marlin"}, '"marlin"'),
                (GPTQ | {"is_marlin_format": True}, "is_marlin_format is true"),
                (GPTQ | {"pack_dtype": "int16"}, '"int16"'),
                (GPTQ | {"adapter": {"rank": 32}}, "adapter is"),
                (AWQ | {"version": "gemv"}, '"gemv"'),
                (AWQ | {"backend": "llm-awq"}, '"llm-awq"'),
                (AWQ | {"zero_point": False}, "zero_point is false"),
                (AWQ | {"bits": 8}, "bits is 8"),
            ]
        ),
    ],
)
def test_other_quantization_is_refused_before_any_download(tmp_path, config, message):
    source = Published(tmp_path, {"model.safetensors": 0})
    with pytest.raises(CorewiseError, match=message):
        find(source, **config)
    assert not source.fetched


def test_gptq_in_pytorch_shards_with_its_settings_beside_them(tmp_path):
    folder, twin = write_quantized(tmp_path, act_order=True)
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"{i % 2}.bin" for i, name in enumerate(stored)}
    for file in set(places.values()):
        save_state_dict({name: stored[name] for name in stored if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    files = find(LocalFolder(folder))
    values = files.open().read(DOWN).astype(np.float32)
    np.testing.assert_array_equal(values, load_file(twin / "model.safetensors")[DOWN])

    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "format": "gptq_v2"}')
    assert find(LocalFolder(folder)).identify() != files.identify()
