"""Whether one cell is a date, a way to reach somebody, or an id."""

import re
import warnings

from dateutil import parser

_ENOUGH_OF_A_DATE = re.compile(r"\d+\D+\d+\D+\d|\d:\d\d|(19|20)\d\d\D+\d|\w\W+(19|20)\d\d\b")
# dateutil knows only English months.
_FOREIGN_DATE = re.compile(
    r"(\w+\.?,? )?\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?(19|20)\d\d(\D{1,5}\d\d?[:.h]\d\d\S*( \w+)?)?"
    r"|\d{4} ?[年년] ?\d\d? ?[月월].{0,20}"
)
_CONTACT = re.compile(
    r"([^<>@]{0,60}<)?[^\s@]+@[^\s@]+\.\w+>?|(https?://|www\.)\S+|@\w+|\d{1,3}(\.\d{1,3}){3}"
    r"|(?=(\D*\d){7})(\+\d[\d ()./-]+|\(?\d+\)?([ /-]\(?\d{2,}\)?)+|0\d{8,})( ?(x|ext\.?) ?\d+)?"
    r"|\d+\w? [\w .]{2,30} (St|Street|Rd|Road|Ave|Avenue|Lane|Drive|Blvd|Way)\b.{0,40}"
    r"|[\w .-]{2,30}(straße|strasse|str\.|weg|platz) \d+\b.{0,40}"
)
_ID = re.compile(r"(?=.*\d)[\w#][\w#./:-]*", re.ASCII)
_LONGEST = 100  # characters


def is_date(text: str) -> bool:
    if len(text) > _LONGEST or not _ENOUGH_OF_A_DATE.search(text):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):  # of a time zone that it does not know
            return bool(_FOREIGN_DATE.fullmatch(text) or parser.parse(text))
    except (ValueError, ArithmeticError):
        return False


def is_contact(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_CONTACT.fullmatch(text))


def is_id(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_ID.fullmatch(text))
