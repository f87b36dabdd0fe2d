"""A run's pictures, as PNG. They leave pyplot and the user's matplotlib settings alone."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from ..models.inputs import printable

_FONT = "DejaVu Sans"  # comes with matplotlib
_MOST_NAMES, _MOST_COUNTS = 60, 25  # classes, beyond which the text would not fit
_LONGEST_NAME = 32


def _style(fonts: Sequence[str] = (_FONT,)) -> AbstractContextManager[None]:
    """A class called `$5 or $10` is not a formula."""
    settings: Any = {"text.parse_math": False, "font.family": list(fonts)}
    return matplotlib.style.context(["default", settings])


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120)
    return file.getvalue()


def curves(history: Sequence[dict[str, Any]]) -> bytes:
    with _style():
        figure = Figure((9, 3.5), layout="constrained")
        for axes, measure in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for split, label in [("train", "training"), ("val", "validation")]:
                values = [entry[f"{split}_{measure}"] for entry in history]
                axes.plot(range(1, len(history) + 1), values, marker=".", label=label)
            axes.set(xlabel="epoch", ylabel=measure)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
        return _png(figure)


def labels_for(classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """What to write for each class, and the fonts for it. A name that is cut short, or that no
    installed font can write, gets its number."""
    names = [printable(name) for name in classes]
    missing, fonts = {ord(letter) for name in names for letter in name}, []
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    # Last Resort has a box for every character.
    for family in [_FONT, *sorted(name for name in installed if "Last" not in name)]:
        if not missing:
            break
        with suppress(OSError, RuntimeError, ValueError):  # removed since matplotlib listed it
            wanted = font_manager.FontProperties(family=[family])
            font = font_manager.get_font(font_manager.findfont(wanted, fallback_to_default=False))
            if covered := {code for code in missing if font.get_char_index(code)}:
                fonts.append(family)
                missing -= covered

    def label(number: int, name: str) -> str:
        written = "".join("?" if ord(letter) in missing else letter for letter in name)
        if len(written) > _LONGEST_NAME:
            written = written[: _LONGEST_NAME - 1] + "…"
        return name if written == name else f"{written} (class {number})"

    return [label(*pair) for pair in enumerate(names)], list(dict.fromkeys([_FONT, *fonts]))


def confusion(counts: Tensor, classes: Sequence[str]) -> bytes:
    """Rows are true classes. The colour is the share of the row, so that small classes show."""
    shares, size = counts / counts.sum(1, keepdim=True).clamp(min=1), len(classes)
    with _style():
        labels, fonts = labels_for(classes if size <= _MOST_NAMES else [])
    with _style(fonts):
        side = 4 + 0.2 * min(size, _MOST_NAMES) + 0.07 * max(map(len, labels), default=0)
        figure = Figure((side + 1, side), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, format=PercentFormatter(1), shrink=0.7, label="of the true class")
        title = f"{int(counts.trace())} of {int(counts.sum())} validation images right"
        axes.set(xlabel="predicted class", ylabel="true class", title=title)
        if labels:
            axes.set_xticks(range(size), labels, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(size), labels)
        for row, column in counts.nonzero().tolist() if size <= _MOST_COUNTS else ():
            color = "white" if shares[row, column] > 0.5 else "black"
            count = str(counts[row, column].item())
            axes.text(column, row, count, ha="center", va="center", color=color)
        return _png(figure)
