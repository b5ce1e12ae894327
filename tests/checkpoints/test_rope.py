import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints import Rope
from corewise._checkpoints.rope import rotary_dim
from corewise._checks import ConfigReader

MAX_POSITIONS = 131_072
TRAINED = "original_max_position_embeddings"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    TRAINED: 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 32_768}
TUNED_YARN = YARN | {"factor": 40.0, TRAINED: 4096, "truncate": False, "beta_fast": 16, "beta_slow": 2}
TUNED_YARN |= {"mscale": 1.0, "mscale_all_dim": 0.707}
LONGROPE = {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [8.0] * 8, TRAINED: 4096}

# From transformers, for a theta of 500,000 and heads of 16: inv_freq, then the attention factor.
STORED = [
    (
        {"rope_type": "default"},
        "1 0.19392276 0.03760603 0.007292665 0.0014142134 0.0002742482 5.3182957e-05 1.0313385e-05",
        1.0,
    ),
    (
        {"rope_type": "linear", "factor": 3.0},
        "0.33333334 0.06464092 0.012535344 0.0024308884 4.714045e-4 9.141606e-05 1.7727652e-05 3.4377952e-06",
        1.0,
    ),
    (
        LLAMA3,
        "1 0.19392276 0.03760603 0.007292665 0.000524846 3.4281024e-05 6.6478697e-06 1.2891732e-06",
        1.0,
    ),
    (
        YARN,
        "1 0.19392276 0.03760603 0.007292665 0.0010606601 0.0001371241 1.3295739e-05 2.5783463e-06",
        1.138629436111989,
    ),
    (
        TUNED_YARN,
        "1 0.19392276 0.03760603 0.003142984 3.5355337e-05 6.8562044e-06 1.3295739e-06 2.578346e-07",
        1.0857263992561355,
    ),
]


def parse(**members):
    return Rope.parse(ConfigReader({"max_position_embeddings": MAX_POSITIONS} | members, "config.json"), 16)


@pytest.mark.parametrize(("scaling", "frequencies", "magnitude"), STORED)
def test_stored_values_to_the_bit(scaling, frequencies, magnitude):
    rope = parse(rope_parameters=scaling | {"rope_theta": 500_000})
    np.testing.assert_array_equal(
        rope.frequencies(16), np.array(frequencies.split(), np.float32), strict=True
    )
    assert rope.magnitude == pytest.approx(magnitude, rel=1e-14)


@pytest.mark.parametrize("scaling", [scaling for scaling, _, _ in STORED])
def test_every_spelling_gives_one_value(scaling):
    newest = scaling | {"rope_theta": 5e5}
    oldest = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    ropes = {
        parse(rope_parameters=newest),
        parse(rope_parameters=newest, rope_theta=1e4, rope_scaling=None),
        parse(rope_parameters=newest, rope_scaling=oldest),
        parse(rope_theta=5e5, rope_scaling=scaling),
        parse(rope_theta=500_000, rope_scaling=oldest),
    }
    assert [rope.theta for rope in ropes] == [5e5]


def test_yarn_implied_and_explicit_values():
    assert parse(rope_scaling=YARN | {"factor": None}) == parse(rope_scaling=YARN)
    assert parse(rope_scaling=YARN | {"attention_factor": 1.5}).magnitude == 1.5
    assert parse(rope_scaling=YARN | {TRAINED: None}).scaling.trained_positions == MAX_POSITIONS
    assert parse(rope_scaling=YARN, **{TRAINED: 4096}).scaling.trained_positions == 4096


def test_explicit_factors_divide_the_frequencies():
    rope = parse(rope_scaling={"rope_type": "factors", "factors": [1, 1, 2, 2, 4, 4, 8, 8]})
    np.testing.assert_array_equal(rope.frequencies(16), Rope().frequencies(16) / [1, 1, 2, 2, 4, 4, 8, 8])
    assert rope.magnitude == 1


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_longrope_takes_its_long_factors_past_the_trained_context(kind):
    rope = parse(rope_scaling=LONGROPE | {"rope_type": kind})
    np.testing.assert_array_equal(rope.frequencies(16, 4096), Rope().frequencies(16) / 2)
    np.testing.assert_array_equal(rope.frequencies(16, 4097), Rope().frequencies(16) / 8)
    assert rope.magnitude == pytest.approx((1 + 5 / 12) ** 0.5)


def test_dynamic_scaling_begins_past_the_trained_context():
    rope = parse(rope_scaling={"type": "dynamic", "factor": 2})
    np.testing.assert_array_equal(rope.frequencies(16, MAX_POSITIONS), Rope().frequencies(16))
    assert Rope().frequencies(16)[-1] / rope.frequencies(16, 2 * MAX_POSITIONS)[-1] == pytest.approx(3)


@pytest.mark.parametrize(("length", "slowed"), [(101, 4), (200, 4), (201, 7), (300, 7)])
def test_dynamic_scaling_goes_by_doublings_up_to_its_factor(length, slowed):
    rope = parse(rope_scaling={"type": "dynamic", "factor": 3}, max_position_embeddings=100)
    assert rope.thresholds == (100, 200)
    assert Rope().frequencies(16)[-1] / rope.frequencies(16, length)[-1] == pytest.approx(slowed)


def test_attn_factor_multiplies_yarns_own_gain():
    """The value is DeepSeek-R1-0528-Qwen3-8B's."""
    assert parse(rope_scaling=YARN | {"attn_factor": 0.8782488562869419}).magnitude == pytest.approx(1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"rope_scaling": {"type": "mrope"}}, '"mrope" .*default, linear, dynamic, llama3, yarn, longrope'),
        ({"rope_scaling": {"factor": 2}}, "rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "above low_freq_factor"),
        ({"rope_scaling": YARN | {"beta_slow": 64}}, "at least beta_slow"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}}, 'disagree on "rope_type"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, '"full_attention" is not supported'),
        ({"rope_scaling": LONGROPE | {"long_factor": [1.0] * 7}}, "long_factor must be a list of 8 numbers"),
        (
            {"rope_scaling": {"rope_type": "factors", "factors": [0] * 8}},
            r"factors\[0\] must be a number from 0.001",
        ),
        ({"rope_scaling": {"factors": [1] * 8}}, "rope_type is missing"),
        ({"rope_scaling": LLAMA3 | {"attn_factor": 0.9}}, "attn_factor.*any type but yarn"),
        ({"rope_theta": 1}, "rope_theta must be .* not 1"),
        ({"rope_theta": float("nan")}, "rope_theta must be .* not nan"),
    ],
)
def test_refusals(members, message):
    with pytest.raises(CorewiseError, match=message):
        parse(**members)


@pytest.mark.reference
@pytest.mark.parametrize("scaling", [scaling for scaling, _, _ in STORED])
@pytest.mark.parametrize("head_dim", [64, 80, 128])
@pytest.mark.parametrize("theta", [1e4, 1.3e5, 5e5, 1e6])
def test_against_transformers(scaling, head_dim, theta):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    rope = parse(rope_theta=theta, rope_scaling=scaling)
    config = LlamaConfig(
        head_dim=head_dim, max_position_embeddings=MAX_POSITIONS, rope_theta=theta, rope_scaling=dict(scaling)
    )
    theirs = LlamaRotaryEmbedding(config)
    # torch's vectorised power is now and then one unit from the rounded result, and differs between CPUs.
    np.testing.assert_array_max_ulp(rope.frequencies(head_dim), theirs.inv_freq.numpy(), 2)
    assert np.count_nonzero(rope.frequencies(head_dim) != theirs.inv_freq.numpy()) <= 2
    assert rope.magnitude == theirs.attention_scaling


def test_proportional_rope_pairs_a_whole_head_and_rotates_its_fastest_pairs_as_a_gguf_says_by_factors():
    def config(**rope):
        return ConfigReader({"max_position_embeddings": 64, "rope_parameters": rope}, "config.json")

    proportional = config(rope_type="proportional", partial_rotary_factor=0.4)
    rope = Rope.parse(proportional, 16)
    assert rotary_dim(proportional, 16) == 16
    assert np.array_equal(rope.frequencies(16), Rope().frequencies(16)[:3])
    assert (
        Rope.parse(config(rope_type="factors", factors=[1] * 3 + [float(np.float32(1e30))] * 5), 16) == rope
    )
    with pytest.raises(CorewiseError, match="large enough to rotate two of the 16"):
        Rope.parse(config(rope_type="proportional", partial_rotary_factor=0.1), 16)
    with pytest.raises(CorewiseError, match=r"factors\[0\] must be"):
        Rope.parse(config(rope_type="factors", factors=[1e30] + [1] * 7), 16)
