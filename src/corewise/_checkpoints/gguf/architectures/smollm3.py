"""SmolLM3."""

from corewise._checkpoints.gguf.architectures.common import like_llama, with_rope_pairs
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def smollm3(hparams: GgufHparams) -> HfMapping:
    """Earlier files list no pattern, and have the published one."""
    pattern = hparams.layer_flags("attention.rope_pattern")
    has_rope = list(map(int, pattern)) if pattern else None
    return with_rope_pairs(like_llama(hparams, "smollm3", no_rope_layers=has_rope), hparams)


REGISTERED = {"smollm3": smollm3}
