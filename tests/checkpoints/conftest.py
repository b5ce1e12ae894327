import json

import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def model(tmp_path):
    """A folder with a small config and two tensors."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 2}))
    tensors = {"matrix": np.arange(12, dtype=np.float32).reshape(4, 3), "gain": np.ones(3, np.float16)}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def sharded(model):
    """The same tensors, in a file each."""
    (model / "model.safetensors").unlink()
    save_file({"matrix": np.arange(12, dtype=np.float32).reshape(4, 3)}, model / "one.safetensors")
    save_file({"gain": np.ones(3, np.float16)}, model / "two.safetensors")
    index = {"weight_map": {"matrix": "one.safetensors", "gain": "two.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    return model
