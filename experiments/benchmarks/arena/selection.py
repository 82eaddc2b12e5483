"""The options that choose tables and seeds."""

from __future__ import annotations

import argparse

from experiments.benchmarks.arena import tables
from experiments.benchmarks.options import add_names, at_least


def _sets() -> dict[str, dict[str, tables.Table]]:
    return {"further": tables.FURTHER, "large": tables.LARGE, "further_large": tables.FURTHER_LARGE}


def _tables() -> dict[str, tables.Table]:
    return tables.STANDARD | tables.FURTHER | tables.LARGE | tables.FURTHER_LARGE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "--tables", [*_sets(), *_tables()], tables.STANDARD)
    parser.add_argument("--seeds", nargs="+", type=at_least(0), default=[0], metavar="N", help="of the splits (0)")


def chosen(options: argparse.Namespace) -> tuple[list[str], list[int]]:
    """The tables' names and the seeds, each once."""
    asked = [name for word in options.tables for name in _sets().get(word, [word])]
    return list(dict.fromkeys(asked)), list(dict.fromkeys(options.seeds))


def table(name: str) -> tables.Table:
    return _tables()[name]
