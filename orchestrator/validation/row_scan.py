"""Streams the rows of one source through the checks that need no tokenizer, and keeps no row.

A scan knows nothing of the config's keys, so that the configs of a folder can share its result.
"""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from orchestrator.config.issues import Severity
from orchestrator.config.section import NO_IMAGES, ImageColumns, ListedRows
from orchestrator.data.fingerprints import (
    Fingerprinter,
    Fingerprints,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.image_reader import ImageReader
from orchestrator.data.prompts import (
    PROMPT_COLUMNS,
    MissingColumnError,
    NothingToLearnError,
    PromptBuilder,
    RowError,
)
from orchestrator.data.readers import ParsedRow, RowReader
from orchestrator.data.row_dataset import RowKind
from orchestrator.data.rows import (
    ABSENT,
    FileMessage,
    Row,
    column_names,
    column_value,
    list_columns,
)
from orchestrator.data.run_images import DEFAULT_RULES, ImageRules
from orchestrator.data.tasks import MAX_LEFT_OUT, max_left_out
from orchestrator.errors import GraderError
from orchestrator.graders.gold import first_present_column
from orchestrator.images.messages import images_in
from orchestrator.planning.images import Size, costliest
from orchestrator.records import Task

MAX_SHOWN_ERRORS = 5
ROWS_FOR_COLUMN_NAMES = 100

MAX_CACHED_ROWS = 2_000_000
ROWS_PER_CACHE_ENTRY = 500
"""What an entry costs besides its rows, each of which takes a few integers."""
SMALL_FILE_BYTES = 128_000

T = TypeVar("T")
Templates = tuple[str | None, str | None]
"""The templates `prompt` and `system`."""
GraderKey = tuple[int, str]
"""A grader's index, and one of its keys."""


class Cause(NamedTuple):
    """What an error in a row is attributed to."""

    setting: str | GraderKey | None = None
    """`prompt`, `system` or a grader's key. None if the row is wrong whatever the config says."""
    columns: tuple[str, ...] = ()
    """For a missing column, the names that would have been accepted."""
    has_nothing_to_learn: bool = False


NOTHING_TO_LEARN = Cause(has_nothing_to_learn=True)


@dataclass(frozen=True)
class GoldColumn:
    key: GraderKey
    names: tuple[str, ...]
    """A row needs one of these."""
    grader_settings: str
    """Stands for `check` when two requirements are compared."""
    check: Callable[[Task, str], object] = field(compare=False)
    """Raises `GraderError` if the grader cannot use the value in a column."""


class RowRequirements(NamedTuple):
    """What a config requires of each row."""

    templates: Templates | None = None
    """None if no prompt is to be rendered."""
    continue_final_message: bool = False
    golds: tuple[GoldColumn, ...] = ()
    optional_columns: tuple[Cause, ...] = ()
    """Columns that a grader is told to read, and can do without."""
    needed_columns: tuple[Cause, ...] = ()
    """Columns that a grader takes as arguments, so that at least one row must have each."""
    row_kind: RowKind | None = None
    """Set if a stage trains on the rows themselves."""
    has_hidden_state: bool = False
    """Whether tasks are identified by their whole rows, and not by their prompts."""
    fingerprint: Fingerprinter | None = None
    """With hidden state, what identifies a task in place of its whole row."""
    read_row: Callable[[Task], object] | None = None
    """An environment's own parser of a row, which may raise `RowError`. It must be hashable."""
    is_compared: bool = True
    """Whether the rows are searched for overlap with others, which takes more hashes."""
    images: ImageColumns = NO_IMAGES
    image_rules: ImageRules = DEFAULT_RULES

    @property
    def unrecognised_row(self) -> Cause | None:
        """The cause for a row that has none of the layouts of `row_kind`."""
        return Cause(None, self.row_kind.columns) if self.row_kind else None


@dataclass
class Scan:
    rows: int = 0
    is_complete: bool = True
    """Whether every row could be parsed."""
    has_lines: bool = True
    """Whether rows are numbered by their line in a text file."""
    may_have_images: bool = False
    """If so, the scan depends on other files than that of the rows, and is not kept."""
    origins: Sequence[str] = ()
    """The folder that each row was made from, if it was."""
    columns: dict[str, None] = field(default_factory=dict)
    """The column names of the first rows, in order."""
    notes: list[FileMessage] = field(default_factory=list)
    passed_over: tuple[Severity, FileMessage] | None = None
    """The first SFT row with columns that bear on its `messages`, and that are not read."""
    error_counts: Counter[Cause] = field(default_factory=Counter)
    errors: dict[Cause, list[FileMessage]] = field(default_factory=lambda: defaultdict(list))
    """The first few of each cause."""
    absent_columns: list[Cause] = field(default_factory=list)
    """The columns that are asked for, and that no row has."""
    prompts: Fingerprints = field(default_factory=Fingerprints)
    """The fingerprints of the rows whose prompts could be rendered."""
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    """The line or row number of each of those."""
    left_out: dict[int, tuple[Cause, str]] = field(default_factory=dict)
    """The rows with unreadable golds or with nothing to learn, by number, if they are few enough
    to be left out."""
    longest_characters: int = 0
    """The length of the longest prompt, or of the longest whole row that a stage trains on."""
    first_with_images: int | None = None
    """The number of the first row whose messages have an image."""
    image_sizes: Sequence[Sequence[Size]] = ()
    """Those of each row that may take the most tokens."""


def scan_file(path: str, requirements: RowRequirements) -> Scan:
    scanner = _Scanner(requirements)
    return scanner.read(RowReader(path, scanner.expected_columns))


def scan_rows(reader: RowReader, requirements: RowRequirements) -> Scan:
    return _Scanner(requirements).read(reader)


def scan_tasks(tasks: Sequence[Task], requirements: RowRequirements) -> Scan:
    own = (task.row if isinstance(task.row, Row) else Row(task.row) for task in tasks)
    rows = (ParsedRow(number, "", row) for number, row in enumerate(own, start=1))
    scan = _Scanner(requirements).run(rows)
    scan.has_lines = False
    return scan


class _Scanner:
    def __init__(self, requirements: RowRequirements) -> None:
        self._requirements = requirements
        templates, may_continue = requirements.templates, requirements.continue_final_message
        self._builder = PromptBuilder(*templates, may_continue) if templates else None
        self._message_columns = self._columns_for_messages()
        golds = (Cause(gold.key, gold.names) for gold in requirements.golds)
        wanted = [*self._message_columns, *golds, *requirements.optional_columns]
        wanted += requirements.needed_columns
        self.expected_columns = [column for each in wanted for column in each.columns]
        self._scan = Scan(absent_columns=wanted)
        self._unreadable: dict[int, tuple[Cause, str]] = {}

    def run(self, items: Iterable[ParsedRow | FileMessage]) -> Scan:
        for item in items:
            if isinstance(item, ParsedRow):
                self._check_row(item.number, Task("", item.row))
            elif item.is_error:
                self._scan.is_complete = False
                self._add_error(Cause(), item.number, item.message)
            else:
                self._scan.notes.append(item)
        return self._scan

    def read(self, reader: RowReader) -> Scan:
        reader = ImageReader(reader, self._requirements.images, self._requirements.image_rules)
        self.run(reader.scan())
        self._scan.has_lines = reader.has_lines
        self._scan.may_have_images = reader.has_candidates
        if isinstance(reader.source, ListedRows):
            self._scan.origins = reader.source.origins
        cause = self._requirements.unrecognised_row
        if cause and self._scan.error_counts[cause] < self._scan.rows:
            self._scan.absent_columns = [c for c in self._scan.absent_columns if c != cause]
        self._leave_out_unusable_rows()
        return self._scan

    def _leave_out_unusable_rows(self) -> None:
        """A launch leaves out a few such rows, so then they are not errors."""
        scan = self._scan
        if len(self._unreadable) <= max_left_out(scan.rows):
            scan.left_out = self._unreadable
            golds = [each for each in scan.errors if isinstance(each.setting, tuple)]
            for cause in golds + [NOTHING_TO_LEARN] * (NOTHING_TO_LEARN in scan.errors):
                del scan.error_counts[cause], scan.errors[cause]

    def _columns_for_messages(self) -> list[Cause]:
        builder = self._builder
        if builder is None:
            return list(filter(None, [self._requirements.unrecognised_row]))
        wanted = [] if builder.prompt else [Cause("prompt", PROMPT_COLUMNS)]
        for setting, template in (("prompt", builder.prompt), ("system", builder.system)):
            wanted += [Cause(setting, (name,)) for name in (template.columns if template else ())]
        return wanted

    def _check_row(self, number: int, task: Task) -> None:
        scan, requirements = self._scan, self._requirements
        scan.rows += 1
        if scan.absent_columns and not requirements.row_kind:
            scan.absent_columns = [each for each in scan.absent_columns if _lacks(task, each)]
        if scan.rows <= ROWS_FOR_COLUMN_NAMES:
            scan.columns.update(dict.fromkeys(column_names(task.row)))
        try:
            self._render_messages(number, task)
        except NothingToLearnError as error:
            self._add_error(NOTHING_TO_LEARN, number, error.reason)
            if len(self._unreadable) <= MAX_LEFT_OUT:
                self._unreadable[number] = NOTHING_TO_LEARN, error.reason
        except RowError as error:
            self._add_rendering_error(number, task, error)
        try:
            if requirements.read_row:
                requirements.read_row(task)
        except RowError as error:
            self._add_error(Cause(), number, error.reason)
        for gold in requirements.golds:
            try:
                gold.check(task, first_present_column(task, gold.names))
            except GraderError as error:
                missing = Cause(gold.key, gold.names)
                cause = missing if _lacks(task, missing) else Cause(gold.key)
                self._add_error(cause, number, str(error))
                if len(self._unreadable) <= MAX_LEFT_OUT:
                    self._unreadable.setdefault(number, (cause, str(error)))

    def _render_messages(self, number: int, task: Task) -> None:
        scan, requirements, builder = self._scan, self._requirements, self._builder
        if kind := requirements.row_kind:
            messages, fingerprint = kind.messages(task), kind.fingerprint(task)
            is_sampled = not scan.passed_over and scan.rows <= ROWS_FOR_COLUMN_NAMES
            if is_sampled and kind.passed_over and (found := kind.passed_over(task)):
                scan.passed_over = found[0], FileMessage(number, found[1], is_error=False)
        elif requirements.has_hidden_state:
            messages = builder.messages(task) if builder else []
            fingerprint = (requirements.fingerprint or row_fingerprint)(task)
        elif builder:
            messages = builder.messages(task, keep_roles=True)
            fingerprint = prompt_fingerprint(task, builder, messages, requirements.is_compared)
        else:
            return
        scan.prompts.append(fingerprint)
        scan.numbers.append(number)
        length = 0
        for message in messages:
            length += len(message.get("content") or "")
        if length > scan.longest_characters:
            scan.longest_characters = length
        if images := images_in(messages):
            # Without Pillow, no size is known.
            sizes = [(each.width, each.height) for each in images if each.width]
            scan.first_with_images = scan.first_with_images or number
            scan.image_sizes = costliest(*scan.image_sizes, sizes)

    def _add_rendering_error(self, number: int, task: Task, error: RowError) -> None:
        """Rendering stops at its first error, but the row may lack several columns."""
        if (cause := self._requirements.unrecognised_row) and isinstance(error, MissingColumnError):
            self._add_error(cause, number, error.reason)
            return
        candidates = self._message_columns if isinstance(error, MissingColumnError) else []
        missing = [each for each in candidates if _lacks(task, each)]
        for cause in missing:
            names = " or ".join(f"`{column}`" for column in cause.columns)
            message = f"no column {names}; the row has {list_columns(task.row)}"
            self._add_error(cause, number, message)
        if not missing:
            self._add_error(Cause("prompt" if self._builder else None), number, error.reason)

    def _add_error(self, cause: Cause, number: int | None, message: str) -> None:
        self._scan.error_counts[cause] += 1
        if len(shown := self._scan.errors[cause]) < MAX_SHOWN_ERRORS:
            shown.append(FileMessage(number, message))


def _lacks(task: Task, cause: Cause) -> bool:
    return all(column_value(task.row, column) is ABSENT for column in cause.columns)


class ScanCache:
    """Keeps scans and splits up to a total number of rows, and starts afresh when it is full."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._rows = 0

    def get(self, key: Hashable, compute: Callable[[], T], count_rows: Callable[[T], int]) -> T:
        if key in self._results:
            known: T = self._results[key]
            return known
        result = compute()
        rows = ROWS_PER_CACHE_ENTRY + count_rows(result)
        if rows <= MAX_CACHED_ROWS:
            if self._rows + rows > MAX_CACHED_ROWS:
                self._results, self._rows = {}, 0
            self._results[key] = result
            self._rows += rows
        return result


def file_identity(path: Path) -> Hashable:
    """A small file is identified by its content, so that its copies are read only once."""
    status = path.stat()
    if status.st_size > SMALL_FILE_BYTES:
        return str(path), status.st_size, status.st_mtime_ns
    return tuple(path.suffixes), hashlib.blake2b(path.read_bytes()).digest()
