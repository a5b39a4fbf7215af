"""Users' names as they are shown. What is stored, compared and exported keeps every character."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """Spell out what would steer a terminal, reverse a line or break an SVG file. JSON stays the same JSON.

    Tabs and line ends stay, and so do the joiners and direction marks that Persian, Hindi or Hebrew need.
    """
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: str) -> str:
    """As `visible`, for a name that must not pass for several lines or cells."""
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")
