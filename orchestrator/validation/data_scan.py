"""Puts every row of one source through the checks that a launch makes, and keeps no row."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.data.fingerprints import Fingerprints, prompt_fingerprint, row_fingerprint
from orchestrator.data.prompts import PROMPT_COLUMNS, MissingColumnError, PromptBuilder, RowError
from orchestrator.data.readers import ParsedRow, RowReader
from orchestrator.data.rows import (
    ABSENT,
    FileMessage,
    Row,
    column_names,
    column_value,
    list_columns,
)
from orchestrator.data.sft import sft_fingerprint, sft_messages
from orchestrator.data.tasks import MAX_LEFT_OUT, max_left_out
from orchestrator.errors import GraderError
from orchestrator.graders.gold import first_present_column
from orchestrator.records import Task

SHOWN_FAULTS = 5
ROWS_FOR_COLUMNS = 100

Templates = tuple[str | None, str | None]
GraderKey = tuple[int, str]
"""A grader's index, and one of its keys."""


class Demands(NamedTuple):
    """What a config asks of each row."""

    templates: Templates | None = None
    """`prompt` and `system`. None where no prompt is to be made."""
    golds: tuple[tuple[GraderKey, tuple[str, ...], Callable[[Task, str], Any]], ...] = ()
    """For each column that a grader needs: its key, the names that will do, and how it is read."""
    is_demonstration: bool = False
    has_hidden_state: bool = False
    """Whether tasks are told apart by their rows, and not by their prompts."""
    read_row: Callable[[Task], object] | None = None
    """An environment's own reading of a row, which may raise `RowError`."""
    optional: tuple[tuple[GraderKey, tuple[str, ...]], ...] = ()
    """Columns that a grader is told to read, and can do without."""
    is_compared: bool = True
    """Whether the rows are searched for overlap with others, which takes more hashes."""


class Cause(NamedTuple):
    setting: str | GraderKey | None = None
    """`prompt`, `system`, or a grader's key. None where the file alone is at fault."""
    columns: tuple[str, ...] = ()
    """Where a column is missing: the names that would have done."""


@dataclass
class Scan:
    rows: int = 0
    is_whole: bool = True
    """Whether every row could be read."""
    has_lines: bool = True
    columns: dict[str, None] = field(default_factory=dict)
    """Those of the first rows."""
    notes: list[FileMessage] = field(default_factory=list)
    counts: Counter[Cause] = field(default_factory=Counter)
    faults: dict[Cause, list[FileMessage]] = field(default_factory=lambda: defaultdict(list))
    """The first few of each cause."""
    unseen: list[Cause] = field(default_factory=list)
    """The columns that are asked for, and that no row has."""
    prompts: Fingerprints = field(default_factory=Fingerprints)
    """Of the rows whose prompts could be made."""
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    """The line or row of each of those."""
    unreadable: dict[int, tuple[Cause, str]] = field(default_factory=dict)
    """By line or row, the golds that can't be read, if they are few enough to be left out."""
    longest: int = 0
    """In characters, of a prompt or a whole demonstration."""


def scan_file(path: str, demands: Demands) -> Scan:
    scanner = _Scanner(demands)
    table = RowReader(path, scanner.expected)
    scan = scanner.run(table.scan())
    scanner.leave_out_a_few()
    scan.has_lines = table.format != "arrow"
    return scan


def scan_tasks(tasks: Sequence[Task], demands: Demands) -> Scan:
    records = (ParsedRow(number, "", Row(task.row)) for number, task in enumerate(tasks, start=1))
    scan = _Scanner(demands).run(records)
    scan.has_lines = False
    return scan


class _Scanner:
    def __init__(self, demands: Demands) -> None:
        self._demands = demands
        self._prompter = PromptBuilder(*demands.templates) if demands.templates else None
        self._for_messages = _columns_for_messages(self._prompter, demands)
        needs = self._for_messages + [Cause(key, columns) for key, columns, _ in demands.golds]
        needs += [Cause(*each) for each in demands.optional]
        self.expected = [column for need in needs for column in need.columns]
        self._scan = Scan(unseen=needs)
        self._unreadable: dict[int, tuple[Cause, str]] = {}

    def run(self, items: Iterable[ParsedRow | FileMessage]) -> Scan:
        for item in items:
            if isinstance(item, ParsedRow):
                self._check(item.number, Task("", item.row))
            elif item.is_error:
                self._scan.is_whole = False
                self._fault(Cause(), item.number, item.message)
            else:
                self._scan.notes.append(item)
        return self._scan

    def leave_out_a_few(self) -> None:
        scan = self._scan
        if len(self._unreadable) <= max_left_out(scan.rows):
            scan.unreadable = self._unreadable
            for cause in [cause for cause in scan.counts if isinstance(cause.setting, tuple)]:
                del scan.counts[cause], scan.faults[cause]

    def _check(self, number: int, task: Task) -> None:
        scan = self._scan
        scan.rows += 1
        if scan.unseen:
            scan.unseen = [need for need in scan.unseen if _lacks(task, need)]
        if scan.rows <= ROWS_FOR_COLUMNS:
            scan.columns.update(dict.fromkeys(column_names(task.row)))
        try:
            self._check_messages(number, task)
        except RowError as error:
            self._blame(number, task, error)
        try:
            if self._demands.read_row:
                self._demands.read_row(task)
        except RowError as error:
            self._fault(Cause(), number, error.reason)
        for key, columns, read in self._demands.golds:
            try:
                read(task, first_present_column(task, columns))
            except GraderError as error:
                need = Cause(key, columns)
                cause = need if _lacks(task, need) else Cause(key)
                self._fault(cause, number, str(error))
                if len(self._unreadable) <= MAX_LEFT_OUT:
                    self._unreadable.setdefault(number, (cause, str(error)))

    def _check_messages(self, number: int, task: Task) -> None:
        scan, demands = self._scan, self._demands
        if demands.is_demonstration:
            messages = sft_messages(task)
            scan.prompts.append(sft_fingerprint(task))
        elif demands.has_hidden_state:
            messages = self._prompter.messages(task) if self._prompter else []
            scan.prompts.append(row_fingerprint(task))
        elif self._prompter:
            messages = self._prompter.messages(task)
            scan.prompts.append(
                prompt_fingerprint(task, self._prompter, messages, demands.is_compared)
            )
        else:
            return
        scan.numbers.append(number)
        length = sum([len(message.get("content") or "") for message in messages])
        scan.longest = max(scan.longest, length)

    def _blame(self, number: int, task: Task, error: RowError) -> None:
        """Rendering stops at its first fault, but the row may lack several columns."""
        suspects = self._for_messages if isinstance(error, MissingColumnError) else []
        missing = [need for need in suspects if _lacks(task, need)]
        for need in missing:
            names = " or ".join(f"`{column}`" for column in need.columns)
            self._fault(need, number, f"no column {names}; the row has {list_columns(task.row)}")
        if not missing:
            self._fault(Cause("prompt" if self._prompter else None), number, error.reason)

    def _fault(self, cause: Cause, number: int | None, message: str) -> None:
        shown, remark = self._scan.faults[cause], FileMessage(number, message)
        self._scan.counts[cause] += 1
        if len(shown) < SHOWN_FAULTS:
            shown.append(remark)


def _columns_for_messages(prompter: PromptBuilder | None, demands: Demands) -> list[Cause]:
    if prompter is None:
        return [Cause(None, ("messages",))] if demands.is_demonstration else []
    needs = [] if prompter.prompt else [Cause("prompt", PROMPT_COLUMNS)]
    for setting, template in (("prompt", prompter.prompt), ("system", prompter.system)):
        needs += [Cause(setting, (column,)) for column in (template.columns if template else ())]
    return needs


def _lacks(task: Task, need: Cause) -> bool:
    return all(column_value(task.row, column) is ABSENT for column in need.columns)
