"""An error in reading a table, whose remedy depends on how the table was given."""

from __future__ import annotations

from collections.abc import Mapping

REMEDIES = {  # in Python; the command has its own
    "cell": 'Correct it or, if the column holds labels, convert it with astype("category").',
    "decimal": "Convert the column to numbers, or read the file with pandas.read_csv(decimal=..., thousands=...).",
    "order": "Convert the column with pandas.to_datetime(format=...), or write dates as 2024-01-31.",
    "century": "Write the years in full, or convert the column with pandas.to_datetime(format=...).",
    "code": "If it is, use replace({value}, numpy.nan); if it is a real value, give the column in other units.",
    "total": 'Delete the row or, if it is data, convert the column with astype("category").',
    "sheet": "Read it with pandas.read_excel(sheet_name=...), and pass the frame.",
    "encoding": "Save it as UTF-8.",
}


class ReadError(ValueError):
    """A problem, the topic of its remedy, and the value that the remedy is about."""

    def __init__(self, problem: str, topic: str = "cell", value: str = "") -> None:
        super().__init__(problem, topic, value)

    def __str__(self) -> str:
        return self.advice(REMEDIES)

    def advice(self, remedies: Mapping[str, str]) -> str:
        problem, topic, value = self.args
        return f"{problem}. {remedies.get(topic, '').format(value=value)}".strip()
