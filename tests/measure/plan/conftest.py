import json

import pytest

from corewise._engine.config import EngineConfig
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.shapes import open_shape


@pytest.fixture
def cost_of(tmp_path):
    """A model's cost and the config behind it. The model may be a config's members."""

    def make(model, **flags):
        if isinstance(model, dict):
            (tmp_path / "shape.json").write_text(json.dumps(model))
            model = tmp_path / "shape.json"
        config = EngineConfig(str(model), **flags)
        return ModelCost.of(open_shape(str(model)), config), config

    return make
