"""What corewise knows of a family: its operations, and how its checkpoints spell things."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.graph.ops import Tensor


@dataclass(frozen=True)
class Family:
    forward: Callable[[PretrainedConfig], Tensor]
    """Records the logits, `[tokens, vocabulary]`."""
    defaults: Mapping[str, Any]
    """For what config.json leaves out, by standard name. A null there means no value, not the default."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The family's own word for each standard name of config.json."""
    prepare: Callable[[ConfigReader], ConfigReader] = lambda config: config
    """Whatever else it takes to put config.json in the standard form. It sees the file as written."""
    prefixes: tuple[tuple[str, str], ...] = (("model.", ""),)
    """How a name in `forward` begins, and how it may begin in a checkpoint instead."""
    unused: str | None = None
    """A pattern for the stored tensors that have no part in the logits of text."""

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
        """RoPE's frequencies follow from the config, in every family."""
        return name.endswith("emb.inv_freq") or bool(self.unused and re.search(self.unused, name))


def sizes(*, vocab: int, context: int, hidden: int, layers: int, heads: int) -> dict[str, Any]:
    """The defaults that every family has, under their standard names."""
    return {
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
