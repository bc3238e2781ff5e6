"""The pictures of benchmarks. Only this needs matplotlib."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check(path: str) -> None:
    """Raise now what would keep the picture from being saved later."""
    file = Path(path)
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {path}; pass a file that ends in .png, .svg or .pdf")
    if not file.parent.is_dir() or file.is_dir():
        raise ValueError(f"--plot is {path}; pass a file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib; install epmoe's extra 'plot'")


class Line(NamedTuple):
    """One field of one family's rows."""

    family: str
    field: str
    style: str
    label: str


def draw(rows: list[dict[str, Any]], title: str) -> "Figure":
    """The times of `epmoe bench`."""
    families = list(dict.fromkeys(row["family"] for row in rows))
    lines = [Line(families[0], "torch_us", "ks-", "plain torch, bf16")]
    for n, family in enumerate(families):
        lines.append(Line(family, "epmoe_us", f"C{n}o-", family))
        lines.append(Line(family, "floor_us", f"C{n}.:", f"floor of {family}"))
    return panels(rows, lines, title, ylabel="microseconds", yscale="log")


def panels(rows: list[dict[str, Any]], lines: list[Line], title: str, **y_axis: Any) -> "Figure":
    """The lines against tokens, in a panel for each shape."""
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    figure = Figure(figsize=(1 + 5 * len(shapes), 4.5), layout="constrained")
    figure.suptitle(title)
    for axes, shape in zip(figure.subplots(1, len(shapes), squeeze=False)[0], shapes, strict=True):
        for family, field, style, label in lines:
            own = [row for row in rows if (row["shape"], row["family"]) == (shape, family)]
            tokens, values = ([row[key] for row in own] for key in ("tokens", field))
            axes.plot(tokens, values, style, label=label)
        axes.set(title=f"H,I,E,K = {shape}", xlabel="tokens", xscale="log", **y_axis)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    return figure
