"""Charts: usually a small one per curve, so that fifty tasks need no legend. Names stay outside the SVG."""

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np
import pygal
from markupsafe import Markup

from wcacl_fast.workflows.report.blocks import Plot

Curve = tuple[np.ndarray, np.ndarray]  # steps, and the value at each; NaN where there is none

_MOST_DOTS = 12
_COLOURS = 10  # that page.css has


def plots(curves: Mapping[str, Curve], last_step: int, one_scale: bool = False) -> list[Plot]:
    known = _drawable(curves)
    everything = np.concatenate([y for _, y in known.values()] or [np.empty(0)])
    return [
        Plot(name, _short(y[-1], 3), _chart(x, y, last_step, _span(everything if one_scale else y)))
        for name, (x, y) in known.items()
    ]


def _drawable(curves: Mapping[str, Curve]) -> dict[str, Curve]:
    """Keeps the curves that have two known points or more, and only those points."""
    known = {name: (x[np.isfinite(y)], y[np.isfinite(y)]) for name, (x, y) in curves.items()}
    return {name: (x, y) for name, (x, y) in known.items() if len(y) > 1}


def _span(values: np.ndarray) -> tuple[float, float]:
    """Wide enough that rounding errors are not drawn as movement."""
    low, high = float(values.min()), float(values.max())
    margin = max(0.02 * (high - low), 0.005 * abs(high)) or 1
    return (low - margin if low < 0 else max(low - margin, 0)), high + margin


def overlaid(curves: Mapping[str, Curve], last_step: int, title: str) -> list[Plot]:
    """Several curves in one large chart, with a legend. More than colours can tell apart get none."""
    known = _drawable(curves)
    if not 1 < len(known) <= _COLOURS:
        return []
    span = _span(np.concatenate([y for _, y in known.values()]))
    chart = _axes((0, max(last_step, 1)), span, whole_steps=True, width=460, height=220)
    for x, y in known.values():
        chart.add("", list(zip(x.tolist(), y.tolist(), strict=True)), show_dots=False)
    return [Plot(title, "", Markup(chart.render()), legend=list(known))]


def against_the_diagonal(
    title: str, figure: str, points: np.ndarray, joined: bool, span: tuple[float, float] | None = None
) -> Plot:
    """`points` is [n, 2], and both axes have one scale."""
    points = points[np.isfinite(points).all(axis=1)]
    span = span or _span(points if len(points) else np.zeros(1))
    chart = _axes(span, span, whole_steps=False, width=230, height=200)
    chart.add("", list(map(tuple, points.tolist())), stroke=joined, dots_size=2 if joined else 1.2)
    chart.add("", [(end, end) for end in span], show_dots=False)
    return Plot(title, figure, Markup(chart.render()), has_diagonal=True)


def _chart(x: np.ndarray, y: np.ndarray, last_step: int, span: tuple[float, float]) -> Markup:
    chart = _axes((0, max(last_step, 1)), span, whole_steps=True, width=230, height=124)
    chart.add("", list(zip(x.tolist(), y.tolist(), strict=True)), show_dots=len(x) <= _MOST_DOTS)
    return Markup(chart.render())


def _axes(across: tuple[float, float], up: tuple[float, float], whole_steps: bool, **size: int) -> pygal.XY:
    chart = pygal.XY(
        **size,
        margin=6,
        margin_right=14,
        spacing=4,
        xrange=across,
        range=up,
        x_labels=[tick for tick in _ticks(*across) if tick == int(tick) or not whole_steps],
        y_labels=_ticks(*up),
        x_value_formatter=_short,
        value_formatter=_short,
        truncate_label=-1,
        show_legend=False,
        dots_size=2,
        css=[],
        js=[],
        no_prefix=True,
        disable_xml_declaration=True,
    )
    chart.add_xml_filter(_drawing_alone)
    return chart


def _ticks(low: float, high: float) -> list[float]:
    """Two to five round numbers."""
    unit = 10 ** math.floor(math.log10((high - low) / 2))
    stride = next(unit * times for times in (5, 2, 1) if (high - low) / (unit * times) >= 2)
    return [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _short(value: float, digits: int = 4) -> str:
    return f"{value / 1000:.{digits}g}k" if 1000 <= abs(value) < 1e6 else f"{value:.{digits}g}"


def _drawing_alone(svg: Element) -> Element:
    """Without pygal's script, styles and dated comment: the page styles its charts, and runs nothing."""
    del svg.attrib["id"]
    svg[:] = [child for child in svg if child.tag == "g"]
    for parent in list(svg.iter()):
        parent[:] = [child for child in parent if child.tag not in ("title", "desc", "rect")]
    return svg
