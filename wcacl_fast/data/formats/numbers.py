"""Numbers as people and spreadsheets write them, and what they write where there is none."""

import re
from collections.abc import Sequence

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
SPREADSHEET_ERROR = re.compile(
    r"#(N/?[AVDB]|NA!|Н/Д|I/T|(NAME|NOM|NOME|NAAM|ИМЯ)\s?\?|¿NOMBRE\?|GETTING_DATA"
    r"|¡?(VALUE|REF|NUM|NULL|DIV/0|SPILL|CALC|ERROR|WERT|BEZUG|ZAHL|VALEUR|VALOR|VALORE|RIF|WAARDE"
    r"|ДЕЛ/0|ЗНАЧ|ССЫЛКА)\s?!)|Err:5\d\d"
)
NO_NUMBER = re.compile(r"n[./]?a\.?|nan|nat|<na>|null|none|nil|missing|unknown|k\.a\.|\\n|[-–—?.]+", re.I)
TOTAL = re.compile(
    r"\W*((grand |sub-?)?tota(l|ls|le|al|ux)( g[eé]n?[eé]?ral)?|sum|summe|somme|suma|gesamt\w*|average|mean"
    r"|mittelwert|moyenne|promedio|итого|всего|[合总總小][计計]|합계)\W*",
    re.IGNORECASE,
)

_WIDE = {code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)}  # digits and signs as East Asia types them
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[+-]?\d{{1,3}}([{other} \u00a0\u202f'’]\d{{2,3}})+(?<=\d{{3}})(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}


def bare_number(cell: str, decimal: str | None = None, units: Sequence[str] = ()) -> str | None:
    """Strips a number of its unit and of the marks between its thousands. Anything else gives None."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if unit := max((unit for unit in units if unit in text), key=len, default=None):
        text = "".join(part.strip() for part in text.split(unit, 1))
    text = text.translate(_WIDE)
    if (decimal or units) and text[:1] + text[-1:] == "()":  # as accountants write a loss
        text = f"-{text[1:-1]}"
    if decimal and _GROUPED[decimal].fullmatch(text):
        return re.sub(rf"[^-+\d{decimal}]", "", text)
    has_other_mark = decimal and {".": ",", ",": "."}[decimal] in text
    return text if NUMBER.fullmatch(text) and not has_other_mark else None


def value_of(number: str) -> float:
    return float(number.replace(",", "."))


class Marks:
    """What a column's points and commas tell of their meaning."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}  # by mark: its place and its number
        self._surely_decimal, self._has_whole = set[str](), False

    def note(self, text: str, place: str) -> None:
        mark = "," if "," in text else "." if "." in text else ""
        self._has_whole |= not mark
        self._first.setdefault(mark, f"{place}: the {'comma' if mark == ',' else 'point'} in {text!r}")
        if not _MAYBE_THOUSANDS.fullmatch(text):
            self._surely_decimal.add(mark)

    def doubt(self, trusts_points: bool) -> str | None:
        """Points are decimal if every number has one: read the other way, only the unit would differ."""
        if "," in self._first and ("." in self._first or "," not in self._surely_decimal):
            return self._first[","]
        is_clear = trusts_points or "." in self._surely_decimal or not self._has_whole
        return None if is_clear else self._first.get(".")
