"""The speed of every weight format beside llama.cpp's, and the tables and plot of docs/quantization.md.

`python -m benchmarks.formats speed` measures. `python -m benchmarks.formats report` sets that beside the
results of `benchmarks.quality wiki.test.raw`.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks import report
from benchmarks.baseline import tool
from benchmarks.compare import Race
from benchmarks.contenders import Corewise, Llama, Work
from benchmarks.report import SMOL

OURS = ["int3", "int8", "int4-rtn-g32", "int4-rtn-g128", "mxfp4", "mxfp8", "mxint8"]
THEIRS = ["Q4_0", "IQ4_XS", "Q4_K_M", "Q8_0"]
RATES = ("prefill", "decode")
WORK = Work(128, 16)


def speed(model: str, formats: list[str], rounds: int) -> None:
    """Each run lies between two of `int4`."""
    int4 = Corewise(model, "int4", WORK)
    others = {
        name: Corewise(model, name, WORK) if name in OURS else Llama(tool("llama-bench"), model, name)
        for name in formats
    }
    race, runs = Race(int4, WORK, RATES), {name: [] for name in formats}
    for _ in range(rounds):
        for name, contender in others.items():
            runs[name].append(race.run(contender))
    report.save(f"formats-{Path(model).name}", runs)


def qualities(model: str) -> dict[str, tuple[float, float | None, int]]:
    """By format. llama.cpp's own run of a file counts before ours."""
    stored = report.load(f"kl-{Path(model).name}-wiki.test-8x512")
    ours = {name.removeprefix("our "): each for name, each in stored.items() if name.startswith("our ")}
    return ours | {name.removesuffix("/int8"): each for name, each in stored.items() if "our " not in name}


def table(model: str) -> None:
    runs = {}
    with suppress(FileNotFoundError):
        runs = report.load(f"formats-{Path(model).name}")
    print(f"\n{model}\n\n| Weights | MB | KL | Prefill | Decode |\n|---|---|---|---|---|")
    for name, (kl, _, size) in sorted(
        qualities(model).items(), key=lambda item: (item[0][0].isupper(), item)
    ):
        speeds = ["", ""]
        if name in runs:
            speeds = [report.spread([run[rate][1] / run[rate][0] for run in runs[name]]) for rate in RATES]
        elif name == "int4" and runs:
            rates = ([run[rate][0] for each in runs.values() for run in each] for rate in RATES)
            speeds = [f"{median(each):.0f} tokens/s" for each in rates]
        label = name if name[0].isupper() else f"`{name}`"
        print(f"| {label} | {size / 1e6:,.0f} | {kl:.3g} | {' | '.join(speeds)} |")


def plot(path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(SMOL), figsize=(15, 5), layout="constrained")
    for axes, (size, model) in zip(panels, SMOL.items(), strict=True):
        for name, (kl, _, count) in qualities(model).items():
            axes.scatter(count / 1e6, kl, color="C0" if name[0].isupper() else "C3")
            is_crowded = (size, name) in (("135M", "mxfp4"), ("1.7B", "int4-rtn-g128"))
            beside = (6, -10) if is_crowded else (6, -1)
            axes.annotate(name, (count / 1e6, kl), xytext=beside, textcoords="offset points", fontsize=8)
        axes.set(title=f"SmolLM2-{size}: corewise (red) and GGUF", xlabel="MB", yscale="log")
        axes.margins(x=0.15)
    panels[0].set_ylabel("KL divergence")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["speed", "report"])
    parser.add_argument("--models", nargs="+", default=list(SMOL.values()))
    parser.add_argument("--formats", nargs="+", default=OURS + THEIRS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    report.print_machine()
    for model in options.models:
        if options.action == "speed":
            speed(model, options.formats, options.rounds)
        else:
            table(model)
    if options.action == "report":
        plot(Path(__file__).parents[1] / "docs" / "quantization.png")


if __name__ == "__main__":
    main()
