"""The distribution of a sweep's ratios, from the file that its `--out` wrote."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.figure
from rich import box
from rich.console import Console
from rich.table import Table

from pykernels.bench.figure import Figure, Results
from pykernels.bench.race import EAGER

from .targets import LEAST, family_of, target_of

TICKS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6)


def by_family(figures):
    families = defaultdict(list)
    for figure in sorted(figures, key=lambda figure: (figure.part, family_of(figure))):
        family = family_of(figure) if target_of(figure) else "under 0.1 ms"
        families[figure.part.split()[1].capitalize(), family].append(figure)
    return families


def misses(figures):
    return [figure for figure in figures if figure.ratio() < target_of(figure)]


def summary(families):
    headings = ("Cases", "Worst", "Median", "Best", "Target", "Below it")
    table = Table("", "Family", *headings, box=box.MARKDOWN)
    for names, figures in families.items():
        ratios, target = [figure.ratio() for figure in figures], target_of(figures[0])
        spread = [f"{pick(ratios):.2f}" for pick in (min, statistics.median, max)]
        verdict = [str(target), str(len(misses(figures)))] if target else []
        table.add_row(*names, str(len(ratios)), *spread, *verdict)
    return table


def listing(figures):
    table = Table("Case", "Setting", "Stock, ms", "Stock / ours", box=box.MARKDOWN)
    for figure in sorted(figures, key=Figure.ratio):
        times = (figure.values[EAGER], figure.ratio())
        table.add_row(figure.label, figure.setting, *map("{:.2f}".format, times))
    return table


def save_chart(families, hardware, path):
    chart = matplotlib.figure.Figure((10, 1 + 0.3 * len(families)), layout="constrained")
    label = "stock's time / ours; a red bar is the target"
    axes = chart.add_subplot(title=hardware, xscale="log", xlabel=label)
    for row, figures in enumerate(families.values()):
        axes.plot([figure.ratio() for figure in figures], [row] * len(figures), "C0o", alpha=0.4)
        if target := target_of(figures[0]):
            axes.plot(target, row, "C3|", markersize=14)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks(TICKS, map("{:g}x".format, TICKS))
    axes.set_yticks(range(len(families)), map(": ".join, families))
    axes.minorticks_off()
    axes.invert_yaxis()
    chart.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    results = Results.load(arguments.results)
    figures = [figure for figure in results.figures if figure.part in LEAST]
    timed = [figure for figure in figures if not figure.failures]
    console = Console(markup=False, width=200)
    console.print(summary(by_family(timed)), "Below their targets:", listing(misses(timed)))
    for figure in figures:
        if figure.failures:
            console.print(f"FAILED {figure.label}, {figure.setting}: {figure.failures}")
    if arguments.chart:
        save_chart(by_family(timed), results.hardware, arguments.chart)


if __name__ == "__main__":
    main()
