"""Our token ids against llama.cpp's, on GGUF files: `python -m benchmarks.tokens [FILE ...]`.

Without files it takes the vocabularies in llama.cpp's source, SmolLM2's, and then Llama 3's under the name of
each other pre-tokenizer that we support.
"""

import argparse
import inspect
import json
import random
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from benchmarks import baseline
from benchmarks.report import SMOL
from corewise._checkpoints.gguf.header import read_header
from corewise._text import Tokenizer
from corewise._text.vocabularies.byte_level import PRE_TOKENIZERS

VOCABULARIES = """
llama-bpe llama-spm qwen2 qwen35 gemma-4 phi-3 baichuan gpt-2 gpt-neox falcon mpt starcoder refact command-r
deepseek-llm deepseek-coder
"""

SENTENCES = """\
I'VE said it: they'Re late, aren't they? It's 12:30 — $1,234,567.89 (±0.5%), or 3.14159e-10.
Größere Straßen führen über die Brücke; l'été prochain, ¿qué harás? İstanbul'da ılık bir gün.
Съешь ещё этих мягких булок. ПриветМир! Καλημέρα, κόσμε. Tiếng Việt có nhiều dấu.
今天的天气很好，我们去公园吧。東京タワーは３３３メートルです！오늘은 날씨가 좋네요…
مرحبًا بالعالم، كيف حالك؟ ١٢٣٤ שָׁלוֹם עוֹלָם नमस्ते दुनिया। ১২৩ สวัสดีครับ தமிழ் ភាសាខ្មែរ ሰላም
👩‍👩‍👧 🇧🇷 🙂🙃 ∀x∈ℝ: x²≥0 ½ Ⅷ ﬁ e\u0301 \u00a0\u3000\u2028\u200b\ufeff\x85\x0b\x1c\x7f 𝔘𝔫𝔦 𠀀
for (int i=0; i<n; ++i) {\r\n\t\tsum += a[i]*b[i]; // parseHTTPResponse\r\n}\r\n\r\n
SELECT * FROM `t` WHERE a<>'b' || ~c; <a href="https://x.example/?q=1&r=2">x</a></s> #include <vector>
"""


def texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Prose and code, and then seeded jumbles that put every kind of character beside every other."""
    draw = random.Random(0)
    calibration = (files("corewise._models.convert") / "calibration.txt").read_text(encoding="utf-8")
    starts = (draw.randrange(len(SENTENCES)) for _ in range(10_000))
    gaps = ["", "", "", " ", "  ", "\n", "\t", " \n\n ", " " * 19, "\n" * 5, "\n" * 37, "1234567"]
    jumble = [SENTENCES[start : start + draw.randint(1, 9)] + draw.choice(gaps) for start in starts]
    kinds = zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True)
    specials = [token for token, kind in kinds if kind in (3, 4) and not token.startswith("[PAD")] or [""]
    return {
        "prose": calibration + SENTENCES,
        "code": inspect.getsource(argparse) + (baseline.SOURCE / "src" / "unicode.cpp").read_text("utf-8"),
        "jumble": "".join(jumble),
        "specials": "".join(text + draw.choice(specials) + draw.choice(gaps) for text in jumble[:1000]),
    }


def llama_ids(path: Path, text: str) -> list[int]:
    command = [baseline.tool("llama-tokenize"), "--model", path, "--stdin", "--no-escape", "--ids"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"llama-tokenize failed:\n{done.stderr[-2000:].decode(errors='replace')}")
    return json.loads(done.stdout)


def compare(path: Path) -> bool:
    metadata = read_header([path]).metadata
    tokenizer, agree = Tokenizer.load(metadata), True
    counts = []
    for title, text in texts(metadata).items():
        ours, theirs = tokenizer.encode(text, add_special_tokens=True), llama_ids(path, text)
        counts.append(f"{title} {len(theirs):,}")
        if ours != theirs:
            agree = False
            counts[-1] += f" ({first_difference(tokenizer, ours, theirs)})"
    print(f"{path.stem}: {'equal' if agree else 'DIFFERENT'}; {', '.join(counts)}", flush=True)
    return agree


def first_difference(tokenizer: Tokenizer, ours: list[int], theirs: list[int]) -> str:
    at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), -1)
    shown = [[tokenizer.token_bytes(token) for token in ids[at:][:4]] for ids in (ours, theirs)]
    return f"at token {at:,} we have {shown[0]}, and llama.cpp {shown[1]}"


def usual_files(scratch: Path) -> Iterator[Path]:
    shipped = {name: baseline.SOURCE / "models" / f"ggml-vocab-{name}.gguf" for name in VOCABULARIES.split()}
    baseline.tool("llama-tokenize")  # fetches the source
    yield from shipped.values()
    yield baseline.gguf(SMOL["135M"], "Q4_0")
    for name in sorted(PRE_TOKENIZERS.keys() - shipped.keys()):
        path = scratch / f"llama-bpe as {name}.gguf"
        path.write_bytes(shipped["llama-bpe"].read_bytes().replace(pre_entry("llama-bpe"), pre_entry(name)))
        assert read_header([path]).metadata["tokenizer.ggml.pre"] == name
        yield path


def pre_entry(name: str) -> bytes:
    """The key, GGUF's number for a string, its length and its text."""
    return b"tokenizer.ggml.pre" + struct.pack("<IQ", 8, len(name)) + name.encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    given = parser.parse_args().files
    with tempfile.TemporaryDirectory() as scratch:
        failures = [path.name for path in given or usual_files(Path(scratch)) if not compare(path)]
    if failures:
        raise SystemExit(f"The ids differ for {', '.join(failures)}.")


if __name__ == "__main__":
    main()
