"""Draw the README's figure from the tables in docs/benchmarks.md: python -m benchmarks.figure"""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
BLUE, ORANGE = "#0072b2", "#d55e00"
# Each job's section, row and column.
JOBS = {
    "180 rows, one factor (lme4)": ("Linear fits", "sleepstudy", "Against lme4"),
    "73,000 rows, crossed (lme4)": ("Linear fits", "insteval", "Against lme4"),
    "Maximal random slopes (lme4)": ("Linear fits", "kb07-20", "Against lme4"),
    "Binary, crossed (glmer)": ("Features", "fit", "binary-small"),
    "Tweedie, 599 rows (glmmTMB)": ("Further families", "Tweedie", "Against glmmTMB"),
    "Trial of 1,000 subjects (mmrm)": ("A longitudinal trial", "1,000 × 8", "Ratio"),
    "2,000 effect sizes (metafor)": ("Meta-analysis", "2,000 in 200, independent", "Against rma.mv"),
    "Curves of 300 subjects (bam)": ("Smooths", "course-300", "Against bam"),
}


def cell(section, row, column):
    """The number before a × or % sign, from the first table of a section that has this row and column."""
    text = (DOCS / "benchmarks.md").read_text("utf-8").split(f"\n## {section}\n")[1].split("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, _, *rows = ([part.strip() for part in line.split("|")[1:-1]] for line in table.splitlines())
        for cells in rows:
            if cells[0] == row and column in header:
                return float(re.search(r"([\d,.]+)[×%]", cells[header.index(column)])[1].replace(",", ""))
    raise KeyError(f"{section} has no {row} under {column}.")


def speeds(axes):
    ratios = {label: cell(*place) for label, place in JOBS.items()}
    labels = sorted(ratios, key=ratios.get)
    bars = axes.barh(labels, [ratios[label] - 1 for label in labels], 0.6, left=1, color=BLUE)
    axes.bar_label(bars, [f"{ratios[label]:.0f}×" for label in labels], padding=3)
    axes.set(xscale="log", xlim=(1, 600), xlabel="R's time over ours", title="Faster than R")
    axes.set_xticks([1, 10, 100], ["1×", "10×", "100×"])


def false_positives(axes):
    designs = ["6 clusters of 100", "8 clusters of 100", "12 clusters of 30", "40 clusters of 30"]
    places = np.arange(len(designs))
    for shift, column, label, colour in (-0.2, "z", "glmer's z test", ORANGE), (0.2, "default", "Our default", BLUE):
        rates = [cell("Few levels in generalised models", design, f"Binary, {column}") for design in designs]
        axes.bar_label(axes.bar(places + shift, rates, 0.38, color=colour, label=label), fmt="%.1f", padding=2)
    axes.axhline(5, color="0.3", linestyle="--", linewidth=0.8, zorder=0)
    axes.set_xticks(places, [design.split()[0] for design in designs])
    axes.set(xlabel="Clusters in a synthetic binary trial", ylabel="True nulls rejected at 5%, in %")
    axes.set_title("Tests that keep their level")
    axes.legend(frameon=False)


if __name__ == "__main__":
    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10.5, 3.6), layout="constrained")
    speeds(left)
    false_positives(right)
    figure.savefig(DOCS / "figures" / "overview.png", dpi=100)
