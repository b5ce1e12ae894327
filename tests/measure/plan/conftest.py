import json

import pytest

from corewise._cli.flags import ModelFlags
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.shapes import open_shape


@pytest.fixture
def cost_of(tmp_path):
    """A model's demand and the settings behind it. The model may be a config's members."""

    def make(model, **flags):
        if isinstance(model, dict):
            (tmp_path / "shape.json").write_text(json.dumps(model))
            model = tmp_path / "shape.json"
        config = ModelFlags(str(model), **flags).check()
        return ModelCost.of(open_shape(str(model)), config), config

    return make
