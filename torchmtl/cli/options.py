"""Each option, declared once for both the command line and YAML."""

from __future__ import annotations

import argparse
import glob
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torchmtl import __version__
from torchmtl.data.names import listing, suggestion


class Option(NamedTuple):
    """An option. One without a `metavar` or `choices` is a switch."""

    name: str
    metavar: str | None
    help: str
    many: bool = False
    required: bool = False
    default: Any = None
    choices: tuple[str, ...] | None = None

    @property
    def is_switch(self) -> bool:
        return not (self.metavar or self.choices)

    @property
    def flag(self) -> str:
        return str(self.metavar) if self.name in ("tables", "model") else f"--{self.name.replace('_', '-')}"


class Command(NamedTuple):
    """A command, which is the function of its name in `module`."""

    module: str
    summary: str
    options: list[Option]


_TABLE_SUFFIXES = (".csv", ".tsv", ".gz", ".xlsx", ".xlsm", ".parquet", ".pq")
_TABLES = Option("tables", "TABLE", "CSV or TSV (gzipped or not), xlsx or Parquet files", many=True, required=True)
_DEVICE = Option("device", "DEVICE", "cpu (the default), cuda or cuda:N", default="cpu")
READING = [
    Option("missing", "TEXT", "more spellings of a missing value, such as -9999", many=True),
    Option("decimal", None, "the decimal mark, where 1,234 could be either", choices=("point", "comma")),
    Option("dates", None, "the order, where 01/02/2024 could be either", choices=("day-first", "month-first")),
    Option("first_year", "YEAR", "the earliest year that the last two digits of 31/01/24 can mean, such as 2000"),
    Option("sheet", "NAME", "the sheet of a workbook, where several would do"),
    Option("encoding", "NAME", "the text encoding, if accents come out wrong"),
]
_TARGET = Option("target", "COL", "the column to predict", required=True)
_TASK = Option("task", "COL", "the column that says which task (site, sensor, patient) a row belongs to")
_FIT = [
    Option("task_from_file", None, "instead of --task: each file is a task, named after the file"),
    Option("out", "DIR", "the folder for the model, report, plots and TensorBoard events", required=True),
    Option("features", "COL", "the columns to predict from (default: all others but identifiers)", many=True),
    Option("ignore", "COL", "columns not to predict from", many=True),
    Option("categorical", "COL", "columns of labels, taken exactly as written even if they are digits", many=True),
    Option("weight", "COL", "a column of row weights"),
    Option("time", "COL", "the column of dates or numbers that is the rows' time (default: found, where it is plain)"),
    Option("no_time", None, "instead of --time: take no column as the time"),
    Option("groups", "COL", "the column of batches or clusters; intervals and errors are then for new groups"),
    Option(
        "warp", "POWER", "the target's Box-Cox power: auto (the default), none, or a number (0: log)", default="auto"
    ),
    Option("keep_outliers", None, "use even the target values that look like gross errors"),
    Option("solver", "NAME", "the solver (default: auto, which chooses from the data)", default="auto"),
    _DEVICE,
    *READING,
]
_SAVED = [Option("model", "DIR", "a folder written by fit, transfer or update", required=True), _TABLES]
_CSV = Option("out", "FILE", "the CSV file to write (default: standard output)")
_NEW_TASKS = Option(
    "new_tasks", None, "tasks that the model has not seen (default: accept, with a note)", choices=("accept", "refuse")
)
_ROWS = [Option("label", "LABEL", "take every row as this task"), _DEVICE, *READING]
_LABELLED = [
    Option(role, "COL", f"the column of {what} (default: the fit's)")
    for role, what in {"target": "true values", "weight": "row weights", "groups": "batches or clusters"}.items()
]
COMMANDS = {
    "fit": Command(
        "fitting",
        "Fit one model for all tasks, and report what sharing gained.",
        [_TABLES, _TARGET, _TASK._replace(help=f"{_TASK.help}; or several, such as school pupil", many=True), *_FIT],
    ),
    "transfer": Command(
        "fitting",
        "Fit a model for one task with few labels, using the other tasks as sources.",
        [_TABLES, _TARGET, _TASK, Option("to", "LABEL", "the task to predict", required=True), *_FIT],
    ),
    "predict": Command(
        "predicting",
        "Write each row as CSV, followed by its prediction and the ends of its interval.",
        [
            *_SAVED,
            _CSV,
            Option("coverage", "P", "the share of true values that intervals should hold (default: 0.9)", default=0.9),
            Option("quantiles", "P", "add a column for each of these quantiles, such as 0.1 0.5 0.9", many=True),
            Option("total_by", "COL", "in place of the rows, write a total for each value of these columns", many=True),
            Option("total", None, "in place of the rows, write their grand total"),
            _NEW_TASKS,
            *_ROWS,
        ],
    ),
    "explain": Command(
        "explaining",
        "Write each row as CSV, followed by its prediction and what each column adds to it.",
        [*_SAVED, _CSV, Option("plot", "FILE", "a PNG file to draw the effects in"), _NEW_TASKS, *_ROWS],
    ),
    "suggest": Command(
        "suggesting",
        "Write as CSV the rows that are most worth measuring next, best first.",
        [*_SAVED, _CSV, Option("count", "N", "how many rows to choose (default: 1)", default=1), _NEW_TASKS, *_ROWS],
    ),
    "evaluate": Command(
        "evaluating",
        "Report a model's errors on labelled rows that it has not seen.",
        [
            *_SAVED,
            Option("out", "DIR", "a folder for the report, its plots and TensorBoard events"),
            *_LABELLED,
            _NEW_TASKS,
            *_ROWS,
        ],
    ),
    "update": Command(
        "updating",
        "Add labelled rows or new tasks to a model, without tuning it again.",
        [
            *_SAVED,
            Option("out", "DIR", "the folder for the updated model (default: the model's own)"),
            Option("repeats", None, "rows that the model has already (default: stop)", choices=("skip", "add")),
            *_LABELLED,
            _NEW_TASKS._replace(help="new tasks (default: accept, unless one is spelt much like another)"),
            *_ROWS,
        ],
    ),
}


REMEDIES = {  # for each topic of a ReadError
    "cell": "Correct it, name it with --missing or, if the column holds labels, name the column with --categorical.",
    "decimal": "Say which with --decimal point or --decimal comma, or write the numbers without separators.",
    "order": "Say which with --dates day-first or --dates month-first, or write dates as 2024-01-31.",
    "century": "Write the years in full or, if the year comes last, give the earliest, as in --first-year 2000.",
    "code": 'If it is, add --missing {value}; if it is a real value, add --missing "".',
    "total": "Delete the row or, if it is data, name the column with --categorical.",
    "sheet": "Name it with --sheet.",
    "encoding": "Save it as UTF-8, or give --encoding.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    example = "example: torchmtl fit sales.csv --target revenue --task shop --out runs/sales"
    parser = _Parser(prog="torchmtl", description="Regression across related tasks.", epilog=example)
    parser.add_argument("--version", action="version", version=f"torchmtl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary, options) in COMMANDS.items():
        needed = [
            f"{o.flag} {o.metavar}" if o.flag[0] == "-" else o.flag + "..." * o.many for o in options if o.required
        ]
        usage = " ".join(["%(prog)s", *needed, *["--task COL"] * (module == "fitting"), "[options]"])
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for option in options:
            settings: dict[str, Any] = {"metavar": option.metavar, "choices": option.choices}
            if option.is_switch:
                settings = {"action": "store_true", "default": None}
            elif not option.flag.startswith("-"):
                settings["nargs"] = "*" if option.many else "?"
            elif option.many:
                settings |= {"nargs": "+", "action": "append" if option.name == "task" else "extend"}
            command.add_argument(option.flag if option.flag[0] == "-" else option.name, help=option.help, **settings)
        command.add_argument("--config", metavar="FILE", help="these options as YAML; the command line wins")
    return parser


def parse(arguments: Sequence[str] | None) -> tuple[str, argparse.Namespace]:
    """The command and its options: from the command line, else from the config file, else the default."""
    given = vars(_parser().parse_args(arguments))
    command = given["command"]
    options = {option.name: option for option in COMMANDS[command].options}
    values: dict[str, Any] = {name: [] if option.many else option.default for name, option in options.items()}
    if given["config"]:
        values |= read_config(Path(given["config"]), COMMANDS[command].options)
    if command == "fit" and given["task"]:
        given |= _task_and_tables(given["task"], given["tables"])
    if given.get("time") or given.get("no_time"):  # either one overrides both in the file
        values |= {"time": None, "no_time": None}
    values |= {name: given[name] for name in options if given[name] not in (None, [])}
    absent = [option.flag for name, option in options.items() if option.required and not values[name]]
    if "task" in options and not (values["task"] or values["task_from_file"]):
        absent.append("--task (or --task-from-file)")
    if absent:
        raise ValueError(f"{command} needs {', '.join(absent)}. See torchmtl {command} --help.")
    if values.get("task") and values["task_from_file"]:
        raise ValueError("Give either --task or --task-from-file, not both.")
    if values.get("time") and values["no_time"]:
        raise ValueError("Give either --time or --no-time, not both.")
    if values.get("total") and values["total_by"]:
        raise ValueError("Give either --total or --total-by, not both.")
    return command, argparse.Namespace(**values | {"tables": _expand(values["tables"])})


def _task_and_tables(given: list[list[str]], tables: list[str]) -> dict[str, list[str]]:
    """The columns of the last --task, and the tables. Those may follow it, as in `--task shop sales.csv`."""

    def is_table(word: str) -> bool:
        paths = [Path(path) for path in _expand([word])]
        return word.lower().endswith(_TABLE_SUFFIXES) or any(path.exists() and not path.is_dir() for path in paths)

    for words in given:
        end = len(words) if tables else next((at for at in range(1, len(words)) if is_table(words[at])), len(words))
        task, tables = words[:end], tables or words[end:]
    if len(given) > 1:
        print("Only the last --task counts. For several columns, write --task school pupil.", file=sys.stderr)
    return {"task": task, "tables": tables}


def _expand(patterns: list[str]) -> list[str]:
    """The files, with wildcards expanded as a shell would, since YAML files and Windows do not."""
    paths = []
    for pattern in (str(Path(pattern).expanduser()) for pattern in patterns):
        paths += [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern)) or [pattern]  # noqa: PTH207
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise ValueError("A table is named twice, so its rows would count twice. Name each once.")
    return paths


def read_config(path: Path, allowed: list[Option]) -> dict[str, Any]:
    """The values that a YAML file gives those options."""
    import yaml

    options = {option.name: option for option in allowed}
    try:
        # Every value stays text, so that a column called "no" or a task called "01" keeps its name.
        config = yaml.load(path.read_bytes(), Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold one option per line, such as `target: price`.")
    values = {}
    for key, value in config.items():
        if (option := options.get(key.replace("-", "_"))) is None:
            raise ValueError(f"{path} has an unknown key {key!r}. {suggestion(key, options)}")
        if value not in ("", "null", "~"):
            values[option.name] = _config_value(option, value, f"In {path}, {key}")
    return values


def _config_value(option: Option, value: Any, where: str) -> Any:
    items = value if option.many and isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{where} must be {'a list of names' if option.many else 'one value'}, not {value!r}.")
    choices = ("true", "false", "yes", "no") if option.is_switch else option.choices
    if choices:
        if value.lower() not in choices:
            raise ValueError(f"{where} must be one of {listing(choices)}, not {value!r}.")
        return value.lower() in ("true", "yes") if option.is_switch else value.lower()
    return items if option.many else value


def as_yaml(options: argparse.Namespace) -> str:
    """A config that repeats the run from any working folder."""
    import yaml

    values = vars(options) | {
        "tables": [str(Path(path).resolve()) for path in options.tables],
        "out": str(Path(options.out).resolve()),
    }
    if isinstance(task := values.get("task"), list) and len(task) == 1:  # as `transfer` takes it too
        values["task"] = task[0]
    return yaml.safe_dump({name: value for name, value in values.items() if value}, sort_keys=False, allow_unicode=True)
