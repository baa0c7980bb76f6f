"""Reads SLURM's options and times, as a config has them."""

import re
import shlex
from typing import NamedTuple, Self

SHORT_NAMES = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile",
    "G": "gpus", "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill",
    "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec",
    "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
OPTION = re.compile(r"--(?P<long>[a-z][a-z\d-]*)(=(?P<value>.*))?|-(?P<short>\w)(?P<rest>.+)?")
TIME = re.compile(r"((?P<days>\d{1,9})-)?(?P<clock>\d{1,9}(:\d{1,9}){0,2})|UNLIMITED|INFINITE")


class Directive(NamedTuple):
    name: str
    value: str | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        """Raises `ValueError` unless it is exactly one option."""
        try:
            first, *others = shlex.split(one_line(text)) or [""]
        except ValueError as error:
            raise ValueError(f"can't be read as an option of sbatch ({error})") from None
        if match := OPTION.fullmatch(first):
            values = [each for each in (match["value"], match["rest"], *others) if each is not None]
            name = match["long"] or SHORT_NAMES.get(match["short"])
            if name and len(values) <= 1 and not any(each.startswith("-") for each in others):
                return cls(name, *values)
        raise ValueError('must be one option of sbatch, such as "--qos=low"; quote any spaces')

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("holds a line break or another control character; remove it")
    return text


def seconds_in(time: str) -> int | None:
    """None where there is no limit. Raises `ValueError` for what is no time."""
    if not (match := TIME.fullmatch(time)):
        raise ValueError('is no time that SLURM reads; write it like "12:00:00" or "2-00:00:00"')
    if not match["clock"]:
        return None
    numbers = [int(each) for each in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(numbers) == 3 else (60, 1)
    clock = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return 86400 * int(match["days"] or 0) + clock or None
