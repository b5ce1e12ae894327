"""The sampling fields of a request, under our names and those of llama.cpp, Ollama, vLLM and SillyTavern."""

import math
from collections.abc import Collection
from typing import Annotated, Any, get_type_hints

from pydantic import Field, SkipValidation, create_model
from pydantic.json_schema import SkipJsonSchema

from corewise import _checks as check
from corewise._engine.request_options import LENGTH, REQUEST_OPTIONS, SAMPLING, Keywords
from corewise._server.fields import UNLISTED, Integer, RequestFields, agreed, unsupported
from corewise._server.http.asgi import ApiError

_KEYWORDS = [
    name
    for name, option in REQUEST_OPTIONS.items()
    if (option.group in (SAMPLING, LENGTH) and name != "max_tokens") or name in ("regex", "choice")
]
"""Each API has its own way to give the others."""

_ALIASES = {
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "seed": ("sampler_seed",),
    "min_tokens": ("min_new_tokens", "min_length"),
    "stop": ("stop_sequence", "stopping_strings"),
    "ignore_eos": ("ban_eos_token",),
    "regex": ("guided_regex",),
    "choice": ("guided_choice",),
}
_UNSET: dict[str, tuple[object, ...]] = {
    "seed": (-1,),
    "min_tokens": (0,),
    "stop": ("", []),
    "ignore_eos": (False,),
}

_ABSENT_SAMPLERS: list[tuple[tuple[str, ...], str, tuple[object, ...]]] = [
    (("typical_p", "typical"), "typical sampling", (1,)),
    (("tfs", "tfs_z"), "tail-free sampling", (1,)),
    (("top_a",), "top-a sampling", (0,)),
    (("top_n_sigma", "nsigma"), "top-n-sigma sampling", (0, -1)),
    (("epsilon_cutoff", "eta_cutoff"), "epsilon or eta sampling", (0,)),
    (("mirostat", "mirostat_mode"), "Mirostat", (0,)),
    (("dry_multiplier",), "the DRY penalty", (0,)),
    (("xtc_probability",), "XTC sampling", (0,)),
    (("dynatemp_range", "dynamic_temperature"), "dynamic temperature", (0,)),
    (("smoothing_factor", "skew"), "smoothing or skew", (0,)),
    (("min_keep",), "a least number of candidates", (0, 1)),
    (("rep_pen_slope",), "a sloped penalty", (0, 1)),
    (("repetition_decay",), "a decaying penalty", (0,)),
    (("encoder_repetition_penalty",), "a penalty for leaving the prompt", (1,)),
    (("no_repeat_ngram_size",), "a ban on repeated n-grams", (0,)),
    (("penalty_alpha",), "contrastive search", (0,)),
    (("guidance_scale",), "classifier-free guidance", (1,)),
    (("num_beams",), "beam search", (1,)),
]
"""Their fields, and the values that turn them off. Their further settings, like `dry_base`, are unknown."""
_ABSENT_FEATURES = {
    "grammar": "GBNF grammars, only json_schema, regex and choice",
    "grammar_string": "GBNF grammars, only json_schema, regex and choice",
    "guided_grammar": "GBNF grammars, only json_schema, regex and choice",
    "banned_strings": "bans on texts, only logit_bias",
    "bad_words": "bans on texts, only logit_bias",
    "allowed_token_ids": "lists of allowed tokens, only choice and logit_bias",
    "lora": "adapters for one request",
}

_TYPES: dict[Any, Any] = {int: Integer | None, float: float | None, bool: bool | None, str: str | None}


def _type_of(keyword: str) -> Any:
    declared: Any = Annotated[get_type_hints(Keywords)[keyword], SkipValidation]
    return _TYPES.get(REQUEST_OPTIONS[keyword].flag_type, declared)


def _fields() -> dict[str, Any]:
    fields = {
        name: (_type_of(name), Field(None, description=REQUEST_OPTIONS[name].help)) for name in _KEYWORDS
    }
    for name, aliases in _ALIASES.items():
        fields |= {alias: (Annotated[_type_of(name), UNLISTED], None) for alias in aliases}
    for names, feature, off in _ABSENT_SAMPLERS:
        fields |= {name: (unsupported(feature, str(off[0]), *off), None) for name in names}
    for name, feature in _ABSENT_FEATURES.items():
        fields[name] = unsupported(feature, "null", "", []), None
    return fields


_DerivedFields: Any = create_model("KeywordFields", __base__=RequestFields, **_fields())

_CUTS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_KOBOLD_SAMPLERS = {0: "top_k", 2: "top_p", 5: "temperature"}
_MAX_SAMPLERS = 100


class SamplingFields(_DerivedFields):  # type: ignore[misc]
    """Most have the names and meanings of the Python keywords."""

    repeat_last_n: Integer | None = None  # llama.cpp and Ollama: 0 is no token, and -1 is all
    repetition_penalty_range: Integer | None = None  # text-generation-webui: 0 is all
    rep_pen_range: Integer | None = None  # KoboldCpp: the same
    do_sample: bool = True
    custom_token_bans: SkipJsonSchema[Any] = None
    adaptive_target: SkipJsonSchema[float] = -1  # off if negative

    # The order of the samplers, for llama.cpp, text-generation-webui and KoboldCpp.
    samplers: SkipJsonSchema[Annotated[list[str], Field(max_length=_MAX_SAMPLERS)] | None] = None
    sampler_priority: SkipJsonSchema[Annotated[list[str], Field(max_length=_MAX_SAMPLERS)] | None] = None
    sampler_order: SkipJsonSchema[Annotated[list[int], Field(max_length=_MAX_SAMPLERS)] | None] = None

    def keywords(self) -> dict[str, Any]:
        if self.adaptive_target >= 0:
            message = "adaptive_target is not supported: corewise does not have adaptive-p. Set it to -1."
            raise ApiError(message, code="unsupported_parameter", param="adaptive_target")
        keywords = {
            name: self.value_of(name, *_ALIASES.get(name, ()), unset=_UNSET.get(name, ()))
            for name in _KEYWORDS
        }
        if isinstance(keywords["stop"], list):  # a form's empty boxes
            keywords["stop"] = [text for text in keywords["stop"] if text != ""]
        if self.top_k == -1:  # how other servers spell "no limit"
            keywords["top_k"] = 0
        keywords |= {"penalty_window": self._penalty_window(), "logit_bias": self._logit_bias()}
        keywords |= self._ordered(keywords)
        if self.top_p == 0 or not self.do_sample:  # OpenAI keeps the likeliest token
            keywords |= {"top_p": None, "temperature": 0}
        return keywords

    def _penalty_window(self) -> int | None:
        """SillyTavern sends one setting under all three names, and means all tokens by 0."""
        spelled = self.value_of("repetition_penalty_range", "rep_pen_range")
        if spelled is None:
            window: int | None = self.value_of("penalty_window", "repeat_last_n", unset=(-1,))
        else:
            window = agreed(
                {"penalty_window": self.penalty_window, "repetition_penalty_range": spelled}, 0, -1
            )
        return window

    def _logit_bias(self) -> object:
        """llama.cpp takes pairs too, and false for a ban."""
        biases, bans = self.logit_bias, self.custom_token_bans
        if isinstance(biases, list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
                raise check.invalid("logit_bias", biases, "an object, or pairs of a token id and a number")
            biases = {str(token): bias for token, bias in biases}
        if bans and isinstance(biases, dict | None):
            tokens = bans if isinstance(bans, list) else str(bans).split(",")
            biases = (biases or {}) | {str(token).strip(): False for token in tokens}
        if not isinstance(biases, dict):
            return biases
        return {token: -math.inf if bias is False else bias for token, bias in biases.items()}

    def _ordered(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """An order matters only for the samplers that are on. `top_k` commutes with all but `top_p`."""
        kobold = [_KOBOLD_SAMPLERS.get(number, "") for number in self.sampler_order or ()]
        if not (order := self.samplers or self.sampler_priority or kobold):
            return {}
        is_on = {name for name, off in _CUTS_OFF.items() if keywords[name] not in (None, off)}
        changes: dict[str, Any] = {name: _CUTS_OFF[name] for name in is_on - {*order} if self.samplers}

        def precedes(*names: str, among: Collection[str] = is_on) -> bool:
            places = [
                order.index(name) for name in names if name in order and name in {*among, "temperature"}
            ]
            return len(places) == len(names) and places == sorted(places)

        is_between = precedes("top_p", "temperature", "min_p") and not self.temperature_last
        if precedes("top_p", "top_k") or precedes("min_p", "top_p") or is_between:
            raise ApiError(
                "This order of samplers is not supported. Use top_k, top_p and min_p, with the temperature "
                "before or after them.",
                code="unsupported_parameter",
            )
        cuts = is_on - {"top_k"} or {"top_p", "min_p"}  # the model's own values may turn them on
        is_last = any(precedes(name, "temperature", among=cuts) for name in cuts)
        return changes | ({"temperature_last": True} if is_last else {})
