"""What a page is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from wcacl_fast.workflows.tables import Cell, Table, number


@dataclass(frozen=True)
class Plot:
    title: str
    last: str  # the curve's final value, or another figure that sums it up
    svg: Markup
    legend: Sequence[str] = ()  # the names of several curves
    has_diagonal: bool = False  # as its second curve


@dataclass(frozen=True)
class Section:
    """A section with no row and no plot is left out of the page."""

    title: str
    note: str = ""
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()


@dataclass(frozen=True)
class Page:
    title: str
    headlines: Mapping[str, str]
    sections: Sequence[Section]
    warnings: Sequence[str] = ()


def shaded_counts(counts: Sequence[int], zero: str = "0") -> list[Cell]:
    """Makes a row of a confusion matrix, shaded by each count's share of the row."""
    return [Cell(f"{count:,}" if count else zero, heat=count / (sum(counts) or 1)) for count in counts]


def heat_map(
    columns: Sequence[str], rows: Mapping[str, Sequence[float | None]], spec: str, title: str = ""
) -> Table:
    most = max((value or 0 for row in rows.values() for value in row), default=0) or 1
    shaded = [
        (name, [Cell(number(value, spec), heat=(value or 0) / most) for value in row])
        for name, row in rows.items()
    ]
    return Table(columns, shaded, title=title)
