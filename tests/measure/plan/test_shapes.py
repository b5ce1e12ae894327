import json
import math

import pytest

from corewise import CorewiseError
from corewise._measure.plan.shapes import MODEL_PRESETS, open_shape


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("opt-1.3b", 1_315_758_080),
        ("opt-30b", 29_974_540_288),
        ("llama2-7b", 6_738_415_616),
        ("Llama2-70B", 68_976_648_192),
        ("llama3-8b", 8_030_261_248),
    ],
)
def test_a_preset_has_its_models_parameters(preset, published):
    stored = {weight.name: weight.stored_shape for weight in open_shape(preset).graph.weights}
    assert sum(map(math.prod, stored.values())) == published


def test_a_config_opens_alone_or_in_a_folder_with_no_weights(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(MODEL_PRESETS["opt-1.3b"] | {"num_hidden_layers": 3}), encoding="utf-8-sig")
    for name in (file, tmp_path):
        shape = open_shape(str(name))
        assert (len(shape.graph.attentions), shape.checkpoint) == (3, None)


def test_a_missing_config_and_a_presets_revision_are_refused(tmp_path):
    with pytest.raises(CorewiseError, match=r"Cannot read .*absent\.json"):
        open_shape(str(tmp_path / "absent.json"))
    with pytest.raises(CorewiseError, match="no revisions"):
        open_shape("opt-1.3b", "main")
