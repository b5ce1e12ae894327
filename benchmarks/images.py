"""The first token of a question about a picture: `python -m benchmarks.images PICTURE...`.

Speed is measured on the first picture, with every engine loaded and warm, in alternating rounds. corewise and
transformers are timed from the file's bytes, and llama.cpp only from the start of its tower, so without
decoding and scaling. Each peer first runs once in all of its settings, and keeps the fastest.

`--accuracy` instead compares corewise's formats with its `fp32`, on the answer that gives to each picture.
`--greedy` compares that answer with transformers' own.
"""

import argparse
import io
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from time import perf_counter

import numpy as np
from PIL import Image

from benchmarks import baseline, report
from corewise import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.api.streams import Stream

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."
_ANSWER_TOKENS = 64

Timed = Callable[[], tuple[float, int]]
"""Gives the seconds to the first token, and the prompt's tokens."""


def chat_about(picture: bytes) -> list[dict[str, object]]:
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def in_corewise(model: str, picture: bytes) -> Timed:
    llm = LLM(model, prefix_cache=False, speculate="off")

    def timed() -> tuple[float, int]:
        stats = llm.chat(chat_about(picture), max_tokens=1).stats
        return stats.ttft_s, stats.prompt_tokens

    timed()
    return timed


@cache
def transformers_answerer(model: str, dtype: str) -> Callable[[bytes, int], tuple[list[int], list[int]]]:
    """From a picture and a number of tokens to the ids of the prompt, and of its greedy answer."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(baseline.THREADS)
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")
    text = processor.apply_chat_template(chat_about(b""), add_generation_prompt=True)

    def answer(picture: bytes, tokens: int) -> tuple[list[int], list[int]]:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        with torch.inference_mode():
            (ids,) = network.generate(**inputs.to(network.dtype), max_new_tokens=tokens, do_sample=False)
        return inputs["input_ids"][0].tolist(), ids[inputs["input_ids"].shape[1] :].tolist()

    return answer


def in_transformers(model: str, picture: bytes, dtype: str) -> Timed:
    answer = transformers_answerer(model, dtype)

    def timed() -> tuple[float, int]:
        start = perf_counter()
        prompt, _ = answer(picture, 1)
        return perf_counter() - start, len(prompt)

    return timed


def in_llama_cpp(model: str, picture: Path, format: str, *flags: str) -> Timed:
    """`format` is the projector's. The text model is Q8_0, as ggml-org publishes it."""
    projector = baseline.HOME / "gguf" / f"mmproj-{Path(model).name}-{format}.gguf"
    files = ["-m", baseline.gguf(model, "Q8_0"), "--mmproj", projector, "--image", picture]
    if not projector.exists():
        baseline.run(*baseline.convert_command(model, projector), "--mmproj", "--outtype", format)
    settings = [
        "-t",
        baseline.THREADS,
        "-n",
        1,
        "-c",
        4096,
        "--log-prefix",
        "--log-timestamps",
        "-lv",
        4,
        *flags,
    ]
    command = [baseline.tool("llama-mtmd-cli"), *files, "-p", QUESTION, *settings]

    def timed() -> tuple[float, int]:
        log = baseline.run(*command)
        start, end = (_logged_at(log, line) for line in ("encoding mtmd batch", "prompt eval time"))
        return end - start, int(re.findall(r"prompt eval time.*/\s*(\d+) tokens", log)[0])

    return timed


def _logged_at(log: str, line: str) -> float:
    minutes, seconds, milliseconds = map(int, re.findall(rf"(\d+)\.(\d\d)\.(\d\d\d)\.\d+ .*{line}", log)[0])
    return 60 * minutes + seconds + milliseconds / 1000


def fastest(peer: str, settings: dict[str, Timed]) -> tuple[str, Timed]:
    seconds = {name: timed()[0] for name, timed in settings.items()}
    print(f"{peer}: {', '.join(f'{name} {each:.1f} s' for name, each in seconds.items())}", flush=True)
    best = min(seconds, key=seconds.__getitem__)
    return f"{peer}, {best}", settings[best]


def speed(model: str, path: Path, rounds: int, dtypes: list[str], projectors: list[str]) -> None:
    picture = path.read_bytes()
    peers = {
        "transformers": {dtype: in_transformers(model, picture, dtype) for dtype in dtypes},
        "llama.cpp": {
            each: in_llama_cpp(model, path, each.split(":")[0], "-fa", each.split(":")[1])
            for each in projectors
        },
    }
    engines = {"corewise": in_corewise(model, picture)} | dict(
        fastest(*each) for each in peers.items() if each[1]
    )
    results = [{name: timed() for name, timed in engines.items()} for _ in range(rounds)]
    for name in engines:
        seconds = [each[name][0] for each in results]
        ratios = [each[name][0] / each["corewise"][0] for each in results]
        print(
            f"{name}: {results[0][name][1]:,} tokens in {report.spread(seconds)} s, {report.spread(ratios)}×"
        )


def follow_up(model: str, picture: bytes) -> None:
    with LLM(model) as llm:
        chat, encoder = chat_about(picture), model_of(llm).engine.core.images
        chat += [{"role": "assistant", "content": llm.chat(chat, max_tokens=16, temperature=0).text.strip()}]
        before = encoder.encoded
        stats = llm.chat(
            [*chat, {"role": "user", "content": "What colours does it have?"}], max_tokens=1
        ).stats
        print(
            f"A follow-up: {stats.ttft_s:.3f} s, with {stats.cached_tokens:,} of {stats.prompt_tokens:,} "
            f"tokens cached and {encoder.encoded - before} views encoded"
        )


def answer_logprobs(
    llm: LLM, picture: bytes, answer: list[int] | None = None
) -> tuple[list[int], np.ndarray]:
    """The distribution before each token of an answer: the one that is given, or else its own."""
    model, rows = model_of(llm), {}
    prompt = model.prompts.chat(chat_about(picture), None, model.max_context)
    first, keywords = len(prompt.tokens) - 1, {"max_tokens": _ANSWER_TOKENS, "temperature": 0}
    if answer:
        prompt, keywords = (
            prompt._replace(tokens=prompt.tokens + answer[:-1]),
            {"max_tokens": 1, "prompt_logprobs": 0},
        )

    def keep(position: int, logits: np.ndarray) -> None:
        if position >= first:
            rows[position] = logits.astype(np.float64) - np.logaddexp.reduce(logits.astype(np.float64))

    (output,) = Stream(model.prepare([prompt], keywords, started=0, on_logits=keep))._outputs()
    return answer or output.token_ids, np.array([rows[position] for position in sorted(rows)])


def accuracy(model: str, paths: list[Path]) -> None:
    pictures = [path.read_bytes() for path in paths]
    with LLM(model, weights="fp32", kv="fp32") as llm:
        answers, exact = zip(*map(partial(answer_logprobs, llm), pictures), strict=True)
    p = np.concatenate(exact)
    for weights in ("auto", "int8", "bf16"):
        with LLM(model, weights=weights) as llm:
            q = np.concatenate(
                [answer_logprobs(llm, *each)[1] for each in zip(pictures, answers, strict=True)]
            )
        kl, agreement = (np.exp(p) * (p - q)).sum(axis=1), (p.argmax(axis=1) == q.argmax(axis=1)).mean()
        error = kl.std() / len(kl) ** 0.5
        print(
            f"{weights}: KL {kl.mean():.4f} ± {error:.4f}, the same top token for {agreement:.1%} of {len(p)}"
        )


def greedy(model: str, paths: list[Path]) -> None:
    with LLM(model, weights="fp32", kv="fp32") as llm:
        for path in paths:
            chat = chat_about(path.read_bytes())
            prompt, expected = transformers_answerer(model, "float32")(path.read_bytes(), _ANSWER_TOKENS)
            output = llm.chat(chat, max_tokens=_ANSWER_TOKENS, temperature=0)
            verdict = (
                "the same" if (llm.tokenize(chat), output.token_ids) == (prompt, expected) else "DIFFERENT"
            )
            print(f"{path.name}: {verdict}, over {len(prompt):,} + {len(expected)} tokens: {output.text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--greedy", action="store_true")
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"], help="For transformers.")
    projectors = [f"{format}:{flash}" for format in ("f16", "bf16", "q8_0") for flash in ("on", "off")]
    parser.add_argument("--projectors", nargs="*", default=projectors, help="For llama.cpp, as TYPE:FLASH.")
    options = parser.parse_args()
    report.print_machine()
    if options.accuracy:
        accuracy(options.model, options.pictures)
    elif options.greedy:
        greedy(options.model, options.pictures)
    else:
        speed(options.model, options.pictures[0], options.rounds, options.dtypes, options.projectors)
        follow_up(options.model, options.pictures[0].read_bytes())


if __name__ == "__main__":
    main()
