"""Results, and the JSON file that keeps them."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..models.inputs import InputError, json_file, printable

OURS = "pykernels"
OURS_IN_GRAPH = "pykernels in graph"
OURS_ALONE = "our kernels alone in graph"  # selection leaves out cuDNN
OURS_ONE_THREAD = "pykernels in 1 thread"


@dataclass
class Figure:
    """One cost, for us and for each peer."""

    label: str
    unit: str
    values: dict[str, float]
    part: str = ""
    setting: str = ""
    conditions: str = ""
    megabytes: dict[str, float] = field(default_factory=dict)
    peaks: str = ""  # of the device, as measured for the roofline
    roofline: float | None = None  # in `unit`
    library_share: float | None = None  # of our convolutions' multiplications
    errors: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def heading(self) -> str:
        return f"{self.part} ({self.conditions})" if self.conditions else self.part

    @property
    def ours(self) -> float:
        """The better of the ways in which users run our code."""
        names = self.values.keys() & {OURS, OURS_IN_GRAPH}
        return min((self.values[name] for name in names), default=math.nan)

    @property
    def best_peer(self) -> float:
        return least_of_peers(self.values)

    def ratio(self, peer: str | None = None) -> float:
        """That peer's cost, or the best peer's, over ours. NaN if either is missing."""
        return (self.values[peer] if peer else self.best_peer) / self.ours

    def ratio_alone(self) -> float:
        return self.best_peer / self.values.get(OURS_ALONE, math.nan)

    def gain_from_threads(self) -> float:
        return self.values.get(OURS_ONE_THREAD, math.nan) / self.ours

    def share_of_roofline(self) -> float:
        return (self.roofline or math.nan) / self.ours

    def as_json(self) -> dict[str, Any]:
        derived = {
            "best_peer_over_ours": self.ratio(),
            "best_peer_over_ours_alone": self.ratio_alone(),
            "one_thread_over_ours": self.gain_from_threads(),
            "share_of_roofline": self.share_of_roofline(),
        }
        finite = {name: value for name, value in derived.items() if math.isfinite(value)}
        return asdict(self) | {"derived": finite}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Figure":
        """Files travel between machines, so their text is made safe to print."""
        figure = Figure(**{name: _printable(x) for name, x in saved.items() if name != "derived"})
        optional = [x for x in (figure.roofline, figure.library_share) if x is not None]
        for number in [*figure.values.values(), *figure.megabytes.values(), *optional]:
            if not isinstance(number, int | float):
                raise InputError(f"{figure.label} has {number!r} in place of a number")
        return figure


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(inner) for key, inner in value.items()}
    return printable(value) if isinstance(value, str) else value


def least_of_peers(costs: dict[str, float]) -> float:
    peers = costs.keys() - {OURS, OURS_IN_GRAPH, OURS_ALONE, OURS_ONE_THREAD}
    return min((costs[name] for name in peers), default=math.nan)


def in_blocks(figures: Sequence[Figure]) -> list[list[Figure]]:
    """Those of one heading and unit share a table, and a panel of the chart."""
    keys = dict.fromkeys((figure.heading, figure.unit) for figure in figures)
    return [[figure for figure in figures if (figure.heading, figure.unit) == key] for key in keys]


@dataclass
class Results:
    hardware: str
    figures: list[Figure]

    def add(self, figure: Figure) -> None:
        """It takes the place of an earlier figure of the same case, unless it has no times."""
        cases = [(other.heading, other.label, other.setting) for other in self.figures]
        if (case := (figure.heading, figure.label, figure.setting)) not in cases:
            self.figures.append(figure)
        elif figure.values:
            self.figures[cases.index(case)] = figure

    def save(self, path: Path) -> None:
        """An interruption leaves the last version whole."""
        figures = [figure.as_json() for figure in self.figures]
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps({"hardware": self.hardware, "figures": figures}, indent=1))
        partial.replace(path)

    @staticmethod
    def load(path: Path, hardware: str | None = None) -> "Results":
        """Refuses those of other hardware, if that is given."""
        with json_file(path) as saved:
            found = printable(saved["hardware"])
            if hardware not in (None, found):
                raise InputError(f"they are from {found}, not from {hardware}")
            return Results(found, [Figure.from_json(fields) for fields in saved["figures"]])
