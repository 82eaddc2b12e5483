"""Options that several benchmarks share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection

from torchmtl.data.names import suggestion


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="read public data sets from this folder instead of downloading")


def add_names(parser: argparse.ArgumentParser, option: str, known: Collection[str], default: Collection[str]) -> None:
    """An option that takes some of the `known` names."""

    def name(word: str) -> str:
        if word not in known:
            raise argparse.ArgumentTypeError(f"there is no {word!r}. {suggestion(word, known)}")
        return word

    others = ", ".join(other for other in known if other not in default)
    text = f"by default: {', '.join(default)}" + (f". Also: {others}" if others else "")
    parser.add_argument(option, nargs="+", type=name, default=list(default), metavar="NAME", help=text)


def at_least(least: int) -> Callable[[str], int]:
    """The `type` of an option that takes whole numbers."""

    def number(word: str) -> int:
        if not word.isdecimal() or int(word) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {word!r}")
        return int(word)

    return number
