"""Users' text on a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters are spelt out, so that a label cannot move the cursor or forge a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, most: int = 300) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
