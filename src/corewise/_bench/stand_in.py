"""A folder that opens as a model of a given shape, and whose weights are made up at every load.

Since it goes by a path, ranks and instances load it as they would any model.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from corewise._checkpoints import RANDOM_WEIGHTS, PretrainedConfig
from corewise._text.spelling import BYTE_LEVEL_ALPHABET, bytes_to_unicode


@contextmanager
def random_weights_folder(config: PretrainedConfig) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="corewise-random-") as folder:
        Path(folder, RANDOM_WEIGHTS).write_text(json.dumps({**config.members, "model_type": config.family}))
        Path(folder, "tokenizer.json").write_text(json.dumps(_tokenizer(config)))
        yield folder


def _tokenizer(config: PretrainedConfig) -> dict[str, Any]:
    """Every id has some text, so that decoding and streaming cost what they would."""
    words = (bytes_to_unicode(b" %x" % number) for number in count())
    tokens = islice(chain(BYTE_LEVEL_ALPHABET, words), config.vocab_size)
    bytes_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytes_level,
        "decoder": bytes_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": []},
    }
