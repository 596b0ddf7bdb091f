"""What a page is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from markupsafe import Markup


@dataclass(frozen=True)
class Cell:
    text: str
    bar: float | None = None  # its length, 0 to 1
    heat: float | None = None  # its shade, 0 to 1
    strong: bool = False
    words: bool = False  # set as prose, not as a number
    runs: Sequence[str] = ()  # relative folders whose reports it links to


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]  # the first heads the rows' names
    rows: Sequence[tuple[str, Sequence[Cell]]]
    totals: Sequence[tuple[str, Sequence[Cell]]] = ()
    title: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    last: str  # the curve's final value, or another figure that sums it up
    svg: Markup
    legend: Sequence[str] = ()  # the names of several curves
    has_diagonal: bool = False  # as its second curve


@dataclass(frozen=True)
class Section:
    """Left out of the page when it has nothing to show."""

    title: str
    note: str = ""
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()


@dataclass(frozen=True)
class Page:
    title: str
    headlines: Mapping[str, str]
    sections: Sequence[Section]
    warnings: Sequence[str] = field(default_factory=list)


def number(value: float | None, spec: str = ".1f", std: float | None = None) -> str:
    if value is None:
        return "–"
    return format(value, spec) + ("" if std is None else f" ± {std:{spec}}")


def score(value: float | None, std: float | None = None) -> Cell:
    """Correlations can be negative, and then have no bar."""
    return Cell(number(value, std=std), bar=min(max(value or 0, 0) / 100, 1))


def heat_map(
    columns: Sequence[str], rows: Mapping[str, Sequence[float | None]], spec: str, title: str = ""
) -> Table:
    most = max((value or 0 for row in rows.values() for value in row), default=0) or 1
    shaded = [
        (name, [Cell(number(value, spec), heat=(value or 0) / most) for value in row])
        for name, row in rows.items()
    ]
    return Table(columns, shaded, title=title)
