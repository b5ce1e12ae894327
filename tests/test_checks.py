import pytest

from corewise import CorewiseError
from corewise import _checks as check
from corewise._checks import ConfigReader


def refusal(call, *arguments, **keywords):
    with pytest.raises(CorewiseError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("value", [0, 9, 1.5, True, "3", float("nan"), [1]])
def test_an_argument_and_a_config_key_are_refused_in_the_same_words(value):
    expected = f"a.json: n must be a whole number from 1 to 8, not {value!r}."
    assert refusal(check.integer, "a.json: n", value, 1, 8) == expected
    assert refusal(ConfigReader({"n": value}, "a.json").integer, "n", high=8) == expected


def test_a_config_may_spell_a_whole_number_as_a_float():
    assert repr(ConfigReader({"n": 4.0}, "a.json").integer("n", high=8)) == "4"


def test_null_is_absent_and_an_absent_key_needs_a_default():
    config = ConfigReader({"on": None, "off": False}, "a.json", spellings={"kind": "model_kind"})
    assert (config.flag("on", True), config.flag("off", True)) == (True, False)
    assert refusal(config.choice, "kind", "ab") == "a.json: model_kind is missing, and must be one of a, b."
