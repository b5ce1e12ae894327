"""Digests of logits and machine code: `PYTHONPATH=tests python -m support.fingerprint [MODEL...]`.

Equal output before and after a refactoring proves that it changed no result, and no kernel's speed. Without
arguments it runs every tiny family.
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

from corewise import LLM
from support.families import VARIANTS, write_variant
from support.stored_logits import TOKENS

_FORMATS = [("int4", "int8"), ("fp32", "fp32")]
_CHECKSUM_BYTES = 32
"""A cached kernel ends in a checksum, which covers the file's name and so the source that traced it."""


def digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COREWISE_CACHE"], seen = folder, set()
        for name in names or VARIANTS:
            model = write_variant(Path(folder, "models", name), name) if name in VARIANTS else name
            for weights, kv in _FORMATS:
                with LLM(model, weights=weights, kv=kv, threads=1) as llm:
                    logits = digest(llm.logits(TOKENS).tobytes())
                compiled = {path.read_bytes()[:-_CHECKSUM_BYTES] for path in Path(folder).glob("kernels/*.o")}
                code, seen = digest(*sorted(compiled - seen)), compiled
                print(f"{name} {weights}: logits {logits}, new kernels {code}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
