"""The options that choose tables and seeds."""

from __future__ import annotations

import argparse

from experiments.benchmarks.arena import tables
from experiments.benchmarks.options import add_names, at_least

ALL_FURTHER = "further"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "--tables", [*tables.STANDARD, *tables.LARGE, ALL_FURTHER, *tables.FURTHER], tables.STANDARD)
    parser.add_argument("--seeds", nargs="+", type=at_least(0), default=[0], metavar="N", help="of the splits (0)")


def chosen(options: argparse.Namespace) -> tuple[list[str], list[int]]:
    """The tables' names and the seeds, each once."""
    asked = [name for word in options.tables for name in (tables.FURTHER if word == ALL_FURTHER else [word])]
    return list(dict.fromkeys(asked)), list(dict.fromkeys(options.seeds))


def table(name: str) -> tables.Table:
    return (tables.STANDARD | tables.FURTHER | tables.LARGE)[name]
