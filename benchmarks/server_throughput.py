"""What HTTP costs: streams from the server against `LLM.generate`. `python -m benchmarks.server_throughput`.

The client runs on the same cores as the server, so its work counts against the server too.
"""

import argparse
import asyncio
from time import perf_counter

from benchmarks import report
from benchmarks.contenders import Work
from benchmarks.report import SMOL, spread
from benchmarks.server_client import Server, serving
from corewise import LLM

_SAMPLING = {"ignore_eos": True, "seed": 0}

Result = tuple[float, list[str]]
"""Seconds, and the text for each prompt."""


def in_process(llm: LLM, prompts: list[list[int]], new: int) -> Result:
    start = perf_counter()
    outputs = llm.generate(prompts, max_tokens=new, **_SAMPLING)
    return perf_counter() - start, [output.text for output in outputs]


async def over_http(server: Server, prompts: list[list[int]], new: int) -> Result:
    bodies = [{"prompt": prompt, "max_tokens": new, "stream": True, **_SAMPLING} for prompt in prompts]
    start = perf_counter()
    answers = await asyncio.gather(*(server.ask("/v1/completions", body) for body in bodies))
    seconds = perf_counter() - start
    return seconds, ["".join(event["choices"][0]["text"] for event in answer.events()) for answer in answers]


def compare(model: str, work: Work, rounds: int) -> None:
    direct_rates, http_rates = [], []
    with (
        LLM(model, prefix_cache=False, speculate="off") as llm,
        serving(model, "--no-prefix-cache", "--speculate", "off") as server,
    ):
        for turn in range(rounds + 1):  # the first warms both up
            prompts = work.prompts()
            if turn % 2:
                direct = in_process(llm, prompts, work.new)
            http = asyncio.run(over_http(server, prompts, work.new))
            if not turn % 2:
                direct = in_process(llm, prompts, work.new)
            assert http[1] == direct[1], "the two did different work"
            if turn:
                direct_rates.append(work.sequences * work.new / direct[0])
                http_rates.append(work.sequences * work.new / http[0])
    ratios = [100 * http / direct for http, direct in zip(http_rates, direct_rates, strict=True)]
    print(f"{model}, {work.sequences} streams of {work.prompt} + {work.new} tokens, {rounds} rounds")
    print(f"LLM.generate, new tokens/s: {spread(direct_rates, 0)}")
    print(f"over HTTP, new tokens/s: {spread(http_rates, 0)}")
    print(f"HTTP as % of LLM.generate: {spread(ratios, 1)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SMOL), help=f"{', '.join(SMOL)} or any model")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--new", type=int, default=96, help="tokens that each stream generates")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    report.print_machine()
    for model in arguments.models:
        compare(SMOL.get(model, model), Work(32, arguments.new, arguments.streams), arguments.rounds)


if __name__ == "__main__":
    main()
