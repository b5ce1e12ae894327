"""Draws docs/performance.png from the saved results of compare, quality and attention."""

from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from benchmarks import report
from benchmarks.attention import LENGTHS

_ROWS = {
    "Prefill 512": ("prefill", "prefill"),
    "Prefill 4,096": ("long", "prefill"),
    "Decode": ("decode", "decode"),
    "Decode at 4,096": ("long", "decode"),
    "Decode, 16 sequences": ("batch16", "decode"),
    "135M decode": ("small", "decode"),
}


def speed(axes: plt.Axes) -> None:
    rows = [report.load(f"compare-{case}")[rate] for case, rate in _ROWS.values()]
    peers = [peer for peer in rows[0] if peer != "transformers"]
    for place, peer in enumerate(peers):
        ratios = {
            index + place / 4: [ours / theirs for ours, theirs in row[peer]["runs"]]
            for index, row in enumerate(rows)
            if peer in row
        }
        ranges = [[abs(end(each) - median(each)) for each in ratios.values()] for end in (min, max)]
        axes.barh(list(ratios), list(map(median, ratios.values())), 0.23, xerr=ranges, label=peer)
    axes.set_yticks([row + (len(peers) - 1) / 8 for row in range(len(rows))], _ROWS)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(title="corewise's speed over each peer's", xlabel="median ratio, with its range")
    axes.legend()


def quality(axes: plt.Axes) -> None:
    for name, (kl, size) in report.load("quality-SmolLM2-1.7B-Instruct").items():
        if size < 2e9:
            axes.scatter(size / 1e6, kl, color="C3" if "/" in name else "C0")
            axes.annotate(
                name.split("/")[0], (size / 1e6, kl), xytext=(6, -3), textcoords="offset points", fontsize=8
            )
    axes.set(
        title="Accuracy: corewise (red) and GGUF",
        xlabel="MB",
        ylabel="KL divergence",
        yscale="log",
        xlim=(850, 2000),
    )


def attention(axes: plt.Axes) -> None:
    for step, style in (("prefill", "-"), ("decode", "--")):
        for color, (name, ratios) in enumerate(list(report.load("attention")[step].items())[1:]):
            axes.plot(LENGTHS, ratios, style, color=f"C{color}", label=f"{name}, {step}")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(title="Online softmax's speed over SlimAttention's", xlabel="tokens of context")
    axes.legend(fontsize=8)


def main() -> None:
    figure, panels = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
    for draw, axes in zip((speed, quality, attention), panels, strict=True):
        draw(axes)
    figure.savefig(Path(__file__).parents[1] / "docs" / "performance.png", dpi=90)


if __name__ == "__main__":
    main()
