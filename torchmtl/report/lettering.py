"""Users' names as plot labels: never read as mathematics, and never drawn as empty boxes."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.text import Text

from torchmtl.report.text import one_line

LONGEST = 28  # characters


def letter(label: Text, name: object, *, longest: int = LONGEST) -> str:
    """Write `name` in the usual font, or else an installed one that has its characters, or else as code points."""
    text = one_line(name)
    if not _has(font_manager.findfont(label.get_fontproperties()), text):
        path = next((path for path in _installed() if _has(path, text)), None)
        if path is None:
            text = text.encode("ascii", "backslashreplace").decode()
        else:
            label.set_fontproperties(font_manager.FontProperties(fname=path, size=label.get_fontsize()))
    label.set_text(text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 + 3 :]}")
    label.set_parse_math(False)
    label.set_usetex(False)
    return label.get_text()


def _has(path: str, text: str) -> bool:
    return _characters(path).issuperset(map(ord, text))


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        font = font_manager.get_font(path)
    except (OSError, RuntimeError):  # a file that FreeType cannot read, such as a colour emoji font
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


@cache
def _installed() -> list[str]:
    """The system's font files, upright sans-serif ones first."""

    def order(path: str) -> tuple[bool, bool, bool, str]:
        name = Path(path).name.lower()
        return "lastresort" in name, any(style in name for style in ("bold", "italic")), "sans" not in name, path

    return sorted(font_manager.findSystemFonts(), key=order)
