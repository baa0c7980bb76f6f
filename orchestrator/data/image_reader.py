"""Reads the images that rows name or hold, and puts an `Image` in the place of each."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.section import ImageColumns
from orchestrator.data.fingerprints import hash_texts
from orchestrator.data.image_cells import (
    add_folder_columns,
    asks_about_image,
    decoded,
    decoded_messages,
    is_folder_metadata,
    listed_values,
    messages_in,
    place_of,
)
from orchestrator.data.image_record import source_folder
from orchestrator.data.readers import ParsedRow, RowReader
from orchestrator.data.rows import (
    ABSENT,
    FileMessage,
    MappedRow,
    Row,
    column_value,
    find_column,
    list_columns,
    row_to_json,
)
from orchestrator.data.run_images import ImageRules, UsualColumns, current_images, require_own_file
from orchestrator.images.files import ImageError
from orchestrator.images.nested import convert_images
from orchestrator.images.values import (
    image_parts,
    image_source,
    is_at_hand,
    is_path,
    is_url,
    looks_like_image,
    unwrapped,
)
from orchestrator.records import Image

if TYPE_CHECKING:
    from orchestrator.data.image_loading import ImageLoader

REFERENCE = "\0image"
"""The one key of the object that stands for an image in a row's text."""
TO_LEAVE_OUT = "to do without the column, set `images = false`"


class ImageReader(RowReader):
    """Gives the rows of another reader with their images."""

    def __init__(
        self, rows: RowReader, columns: ImageColumns, checked_with: ImageRules | None = None
    ) -> None:
        """With `checked_with`, the images are only checked, and cannot be opened later."""
        super().__init__(rows.source)
        self.has_candidates = False
        """Whether any cell might have been an image, so that more than the rows' text counts."""
        self._rows, self._columns, self._run = rows, columns, current_images()
        self._rules, self._is_recorded = checked_with or self._run.rules, not checked_with
        self._image_columns = {columns.named} if columns.named else set[str]()
        self._doubts: dict[str, FileMessage] = {}
        """For each usual column, the first row that is wrong if the column holds images."""
        self._passed_over: dict[str, int] = {}
        """For each usual column, the first row in which it holds something else."""
        self._mapped_columns = frozenset[str]()
        self._first_without_file: int | None = None
        self._is_folder, self._has_warned = is_folder_metadata(self.source), False

    def scan(self) -> Iterator[ParsedRow | FileMessage]:
        named, is_folder = self._columns.named, self._is_folder
        reads_all = is_folder or bool(named) or any("mage" not in c for c in self._columns.usual)
        first, has_named = None, not named
        for item in self._rows.scan():
            if isinstance(item, FileMessage):
                self.format = self._rows.format
                yield item
                continue
            if first is None:
                first, self.format = item.row, self._rows.format
                self._mapped_columns = getattr(first, "written", frozenset())
                yield from self._note_other_columns(item)
            # Most rows are told to have no image at the cost of this search.
            if not (reads_all or "mage" in item.text or "MAGE" in item.text):
                yield item
                continue
            if is_folder and (named or self._columns.usual):
                add_folder_columns(item.row)
            has_named = has_named or column_value(item.row, named or "") is not ABSENT
            try:
                yield from self._with_images(item)
            except ImageError as error:
                yield FileMessage(item.number, str(error))
        for column, number in self._passed_over.items():
            if column not in self._image_columns and self._rules.must_show_images:
                reason = f"`{column}` is not shown, since it names no image file that is there"
                message = f"{reason}; if that is meant, set `images = false`"
                yield FileMessage(number, message, is_error=False, is_warning=True)
        if self._first_without_file and self._image_columns:
            reason = "the row names no image in `file_name`, so it has only its text; add one"
            yield FileMessage(self._first_without_file, reason, is_error=False, is_warning=True)
        if first is not None and not has_named:
            reason = f"no row has the column `{named}` that `images` names"
            yield FileMessage(None, f"{reason}; the first has {list_columns(first)}")

    def parse(self, text: str, source: int) -> Row:
        row = self._rows.parse(text, source)
        if self.has_candidates and self._loader.images:
            self._restore(row)
        return row

    def _restore(self, value: dict[str, Any] | list[Any]) -> None:
        places: Any = value
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict) and str(each.get(REFERENCE)) in self._loader.images:
                places[key] = self._loader.images[each[REFERENCE]]
            elif isinstance(each, dict | list):
                self._restore(each)

    def _with_images(self, item: ParsedRow) -> Iterator[ParsedRow | FileMessage]:
        row, found = item.row, list[Image]()
        if named := self._columns.named:
            found += self._read_column(row, named)
        for column in self._columns.usual:
            if self._holds_images(item, column):
                yield from self._read_usual_column(item, column, found)
        for column in self._columns.of_messages:
            found += self._read_parts(row, column)
        if not found:
            self._require_no_tag(item)
            if self._is_folder:  # without the column that was added
                self._first_without_file = self._first_without_file or item.number
                item = item._replace(row=self._rows.parse(item.text, getattr(row, "source", 0)))
            yield item
            return
        own_files = [each for each in found if isinstance(each.source, Path)]
        if isinstance(row, MappedRow) and own_files:
            # The same path may name another picture in another folder.
            row.source = hash_texts([str(row.source), *(each.sha256 for each in own_files)])
        if self._is_recorded:
            self._record(own_files)
        text = row_to_json(convert_images(row, lambda image: {REFERENCE: image.sha256}))
        yield ParsedRow(item.number, text, row)

    def _record(self, images: list[Image]) -> None:
        hashes = self._run.read.setdefault(str(self.source), {})
        folder = f"{source_folder(str(self.source))}/"
        hashes |= {str(each.source).removeprefix(folder): each.sha256 for each in images}

    def _holds_images(self, item: ParsedRow, column: str) -> bool:
        """A column of that name may hold anything. But if one value is an image, all must be."""
        if not (values := listed_values(column_value(item.row, column))):
            return False
        self.has_candidates = True
        if column in self._image_columns or any(self._is_image(v, item.row) for v in values):
            return True
        self._passed_over.setdefault(column, item.number)
        if column not in self._doubts:
            reason = f"`{column}` holds images in other rows, but here {values[0]!r:.60}"
            self._doubts[column] = FileMessage(
                item.number, f"{reason}; correct it or, {TO_LEAVE_OUT}"
            )
        return False

    def _is_image(self, value: Any, row: Row) -> bool:
        """Many a text data set has the address of a picture that its prompts do without."""
        if not looks_like_image(value, self._folders):
            return False
        is_optional = self._rules.usual is UsualColumns.SHOWN_IF_PRESENT
        return not is_optional or is_at_hand(value, self._folders) or self._depends_on_images(row)

    def _depends_on_images(self, row: Row) -> bool:
        is_answered = self._columns.are_answered and row.get("messages") is None
        return is_answered or asks_about_image(row)

    def _read_usual_column(
        self, item: ParsedRow, column: str, found: list[Image]
    ) -> Iterator[FileMessage]:
        """Adds to `found`, or says why not."""
        row, usual = item.row, self._rules.usual
        if not self._rules.shows_images:
            if usual is not UsualColumns.OLDER_RUN and self._depends_on_images(row):
                fix = (
                    "install it" if usual is UsualColumns.NO_PILLOW else "choose a model that sees"
                )
                problem = f"the row has an image in `{column}`, but {usual.value}"
                raise ImageError(f"{problem}; {fix} or, {TO_LEAVE_OUT}")
            reason = f"the images in `{column}` are not shown, since {usual.value}"
            yield from self._warn(item, f"{reason}; if that is meant, set `images = false`")
            return
        try:
            found += self._read_one_of_two(row, column, found)
        except ImageError as error:
            if self._rules.must_show_images:
                if self._is_folder or self.is_class_folder:  # its rows are nothing without them
                    raise
                raise ImageError(f"{error} ({TO_LEAVE_OUT})") from None
            yield from self._warn(item, f"{error}. A model that sees needs it; {TO_LEAVE_OUT}")
            return
        self._image_columns.add(column)
        if doubt := self._doubts.pop(column, None):
            yield doubt

    def _read_one_of_two(self, row: Row, column: str, earlier: list[Image]) -> list[Image]:
        if not earlier:
            return self._read_column(row, column)
        values = listed_values(column_value(row, column))
        if all(self._image(each, column) in earlier for each in values):
            return []
        raise ImageError(f"`{column}` and another column hold images; name one in the key `images`")

    def _require_no_tag(self, item: ParsedRow) -> None:
        """A tag beside an empty images column stands for a picture that is missing."""
        for column in filter(None, (self._columns.named, *self._columns.usual)):
            value = column_value(item.row, column)
            is_empty = value is not ABSENT and not listed_values(value)
            if is_empty and self._columns.are_shown and asks_about_image(item.row):
                reason = f"the messages have a place for an image, but `{column}` is empty; add it"
                if column in self._image_columns:
                    raise ImageError(reason)
                self._doubts.setdefault(column, FileMessage(item.number, reason))

    def _note_other_columns(self, item: ParsedRow) -> Iterator[FileMessage]:
        """Says so if the first row has images under a name that is not looked for."""
        usual = self._columns.usual
        if not usual or not self._rules.must_show_images:
            return
        row = Row(item.row)
        if self._is_folder:
            add_folder_columns(row)
        is_shown = any(looks_like_image(v) for c in usual for v in listed_values(row.get(c)))
        for column in sorted(row.keys() - {find_column(row, each) for each in usual}):
            values = [
                each for each in listed_values(row[column])[:1] if is_path(each) or not is_url(each)
            ]
            # Beside an image, a mere name is usually that of its file.
            if values and looks_like_image(values[0]) and not (is_shown and is_path(values[0])):
                self.has_candidates = True
                reason = f"`{column}` seems to hold images, which are not shown"
                fix = f'set `images = "{column}"`, or to another column, or to false'
                yield FileMessage(item.number, f"{reason}; {fix}", is_error=False, is_warning=True)

    def _warn(self, item: ParsedRow, message: str) -> Iterator[FileMessage]:
        if not self._has_warned:
            self._has_warned = True
            yield FileMessage(item.number, message, is_error=False, is_warning=True)

    def _read_column(self, row: Row, column: str) -> list[Image]:
        holder, key = place_of(row, column)
        if key is None:
            return []
        images = [self._image(each, column) for each in listed_values(holder[key])]
        if images:
            holder[key] = images if isinstance(decoded(holder[key]), list) else images[0]
        return images

    def _read_parts(self, row: Row, column: str) -> list[Image]:
        """Reads the images that messages carry themselves."""
        if (key := find_column(row, column)) is None:
            return []
        found, messages = [], decoded_messages(row[key])
        for number, message in messages_in(messages):
            for part in image_parts(message):
                if given := unwrapped(part) or part.get("value"):
                    found.append(self._image(given, f"{column}.{number}.content"))
                    held = "value" if part.get("value") else "image"  # the first is LlamaFactory's
                    part.clear()
                    part |= {"type": "image", held: found[-1]}
            if values := listed_values(message.get("images")):  # as Ollama has them
                message["images"] = [self._image(v, f"{column}.{number}.images") for v in values]
                found += message["images"]
        if found:
            row[key] = messages
        return found

    def _image(self, value: Any, column: str) -> Image:
        self.has_candidates = True
        try:
            source = image_source(value, self._folders)
            if find_column(dict.fromkeys(self._mapped_columns), column.split(".")[0]) is None:
                require_own_file(self.source, source, self._folders)
            return source if isinstance(source, Image) else self._loader.load(source)
        except ImageError as error:
            raise ImageError(f"`{column}`: {error}") from None

    @cached_property
    def _loader(self) -> "ImageLoader":
        from orchestrator.data.image_loading import ImageLoader

        return ImageLoader(is_checked_only=not self._is_recorded)

    @cached_property
    def _folders(self) -> list[Path]:
        return replace(self._run, rules=self._rules).folders_of(self.source)


def with_images(rows: RowReader, columns: ImageColumns) -> RowReader:
    return (
        ImageReader(rows, columns)
        if columns.named or columns.usual or columns.of_messages
        else rows
    )
