"""The results of `benchmarks.layer`: speed-ups, tables and the picture."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epmoe.cli import plot
from epmoe.cli.measure import Row
from epmoe.formats import FAMILIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Results:
    machine: str
    epmoe: list[Row] = field(default_factory=list)  # as `measure_family` gives them
    peers: list[Row] = field(default_factory=list)  # shape, peer, weights, tokens, error, us
    skipped: list[Row] = field(default_factory=list)  # shape, peer, reason

    def speed_ups(self) -> Iterator[Row]:
        """Over the fastest peer whose weights are in the same format, wherever there is one."""
        for row in self.epmoe:
            case = (row["shape"], row["tokens"], FAMILIES[row["family"]].weights.name)
            peers = [p for p in self.peers if (p["shape"], p["tokens"], p["weights"]) == case]
            if row["ok"] and peers:
                best = min(peers, key=lambda peer: peer["us"])
                where = {key: row[key] for key in ("shape", "family", "tokens")}
                yield {**where, "peer": best["peer"], "speed_up": best["us"] / row["epmoe_us"]}

    def summary(self) -> Iterator[Row]:
        speed_ups = list(self.speed_ups())
        for family in _distinct(speed_ups, "family"):
            own = [row for row in speed_ups if row["family"] == family]
            yield {
                "family": family,
                "cases": len(own),
                "geometric_mean": statistics.geometric_mean(row["speed_up"] for row in own),
                "worst": min(own, key=lambda row: row["speed_up"]),
            }

    def markdown(self) -> str:
        parts = [f"{self.machine}. Microseconds; columns are tokens."]
        parts += [self._times(shape) for shape in _distinct(self.epmoe, "shape")]
        header = ["Family", "Cases", "Geometric mean", "Worst case", "H,I,E,K", "Tokens", "Peer"]
        lines = [
            [
                f"`{row['family']}`",
                row["cases"],
                *(f"{ratio:.2f}x" for ratio in (row["geometric_mean"], row["worst"]["speed_up"])),
                *(row["worst"][key] for key in ("shape", "tokens", "peer")),
            ]
            for row in self.summary()
        ]
        if lines:
            parts += ["Against the fastest peer with the same weights:", _table(header, lines)]
        if self.skipped:
            notes = (f"- {row['peer']} at {row['shape']}: {row['reason']}" for row in self.skipped)
            parts += ["Skipped:", "\n".join(notes)]
        return "\n\n".join(parts)

    def _times(self, shape: str) -> str:
        """Each format's families, and then its peers."""
        ours = [row for row in self.epmoe if row["shape"] == shape]
        formats: dict[str, dict[str, dict[int, str]]] = {}
        for row in ours:
            lines = formats.setdefault(FAMILIES[row["family"]].weights.name, {})
            cell = f"{row['epmoe_us']:.1f}" if row["ok"] else "FAILED"
            lines.setdefault(f"`{row['family']}`", {})[row["tokens"]] = cell
        for row in self.peers:
            if row["shape"] == shape:
                lines = formats.setdefault(row["weights"], {})
                lines.setdefault(row["peer"], {})[row["tokens"]] = f"{row['us']:.1f}"
        counts = _distinct(ours, "tokens")
        cells = [
            [name, *(times.get(tokens, "") for tokens in counts)]
            for lines in formats.values()
            for name, times in lines.items()
        ]
        return _table([f"H,I,E,K = {shape}", *counts], cells)

    def figure(self) -> "Figure":
        rows = list(self.speed_ups())
        families = enumerate(_distinct(rows, "family"))
        lines = [plot.Line(family, "speed_up", f"C{n}o-", family) for n, family in families]
        figure = plot.panels(rows, lines, self.machine, ylabel="speed-up over the fastest peer")
        for axes in figure.axes:
            axes.axhline(1, color="black", linewidth=1)
        return figure


def _distinct(rows: list[Row], key: str) -> list:
    return list(dict.fromkeys(row[key] for row in rows))


def _table(header: list, lines: Iterable[list]) -> str:
    first, *rest = ("| " + " | ".join(map(str, cells)) + " |" for cells in (header, *lines))
    return "\n".join([first, "|---" + "|--:" * (len(header) - 1) + "|", *rest])
