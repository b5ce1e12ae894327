"""A model family: its forward pass, its config's defaults, and the names that its checkpoints use."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families.mtp import MtpHead
from corewise._models.graph.ops import Tensor


@dataclass(frozen=True)
class Family:
    forward: Callable[[PretrainedConfig], Tensor]
    """Records the logits, `[tokens, vocabulary]`."""
    defaults: Mapping[str, Any]
    """Defaults for keys that config.json lacks, by standard name. A null there overrides the default."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """From a standard config key to the family's own, like transformers' `attribute_map`."""
    prepare: Callable[[ConfigReader], ConfigReader] = lambda config: config
    """Any other normalisation of config.json. It runs first, on the file as written."""
    prefixes: tuple[tuple[str, str], ...] = (("model.", ""),)
    """Pairs of a tensor name's prefix in `forward` and one that a checkpoint may use instead."""
    constants: Callable[[PretrainedConfig], Mapping[str, Sequence[int]]] = lambda config: {}
    """Integer tensors that `forward` derives from the config. Any that are stored must agree."""
    unused: str | None = None
    """A regex for stored tensors that the text model does not use, such as masks or a vision tower."""
    mtp: Callable[[PretrainedConfig, Tensor], MtpHead] | None = None
    """From the logits, records the MTP head that a checkpoint may have. `unused` must match its tensors."""
    may_transpose_experts: bool = False
    """Whether fused experts may be stored as `[expert, inputs, outputs]`. Only their shapes tell."""

    def standardize(self, config: ConfigReader) -> ConfigReader:
        config = self.prepare(config)
        spellings = {key: own for key, own in self.spellings.items() if own in config}
        renamed = {key: config.get(own) for key, own in spellings.items()}
        return ConfigReader(
            {**self.defaults, **config.members, **renamed}, config.source, spellings=spellings
        )

    def find(self, name: str, stored: Container[str]) -> str | None:
        """The name under which a weight is stored, if it is."""
        others = (other + name.removeprefix(own) for own, other in self.prefixes if name.startswith(own))
        return next((candidate for candidate in (name, *others) if candidate in stored), None)

    def ignores(self, name: str) -> bool:
        """Whether a stored tensor may go unused. RoPE's frequencies are always computed from the config."""
        return name.endswith("emb.inv_freq") or bool(self.unused and re.search(self.unused, name))


def text_part(config: ConfigReader) -> ConfigReader:
    """The language model's part of a multimodal config. Whether the head is tied may be stated outside it."""
    text = config.section("text_config")
    tied = {key: config.get(key) for key in ("tie_word_embeddings",) if key in config}
    return ConfigReader({**text.members, **tied}, text.source)


def sizes(*, vocab: int, context: int, hidden: int, layers: int, heads: int) -> dict[str, Any]:
    """The defaults that every family has, under their standard names."""
    return {
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
