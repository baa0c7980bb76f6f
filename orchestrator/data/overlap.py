"""Finds the evaluation tasks that are also trained on, whatever the template."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby

from orchestrator.data.fingerprints import END_OF_TEXT, Fingerprint, Fingerprints
from orchestrator.heartbeat import beat

MAX_SHARERS = 50
"""A sentence that is in more tasks than this identifies none of them."""
KEPT_TOGETHER, KEPT_TOGETHER_ONE_IN = 20, 10
"""Prompts that share images stay together up to this count, or this part of all if that is more."""

Sentences = list[int]
"""A text, as the hash of each sentence."""


class OverlapIndex:
    """Indexes some tasks of one file, so that training rows can be checked against them.

    A training row matches a task if it is the same row, if it has the same prompt apart from the
    system message, if all the values that fill one prompt are whole sentences of the other, or if
    it shows the task's own image, with whatever text."""

    def __init__(self, file: Fingerprints, indices: Iterable[int]) -> None:
        self._file, self._indices = file, array("q", indices)

    def pairs(
        self, training: Iterable[Fingerprint], except_images: Container[int] = ()
    ) -> Iterator[tuple[int, int]]:
        """Yields each match: the task's index in its file, and the row's position in `training`."""
        for position, row in enumerate(training):
            beat()
            found = {*self._by_hash.get(row.row, ()), *self._by_hash.get(row.prompt, ())}
            # The rows of one file are different tasks, however alike they are.
            if not self._is_in_file(row):
                found |= self._similar(row)
            for image in row.images:
                if image not in except_images:
                    found.update(self._by_image.get(image, ()))
            for index in sorted(found):
                yield index, position

    def rows_with_own_images(self, training: Fingerprints, indices: Iterable[int]) -> set[int]:
        """Those of the rows that show a task's own image, unless it is common among them."""
        if not (training.images and self._by_image):
            return set()
        own = self._by_image.keys() - common_images(training)
        return {index for index in indices if not own.isdisjoint(training.images.get(index, ()))}

    def _similar(self, row: Fingerprint) -> set[int]:
        found = set(self._by_question.get(row.question, ()))
        rare = self._by_rarest_sentence.keys() & row.sentences
        last = next(filter(END_OF_TEXT.__ne__, reversed(row.sentences)), END_OF_TEXT)
        if not rare and last not in self._by_sentence:  # so neither can be inside the other
            return found
        texts, values = _texts_and_values(row)
        for sentence in rare:
            for index in self._by_rarest_sentence[sentence]:
                if _is_inside(self._parts[index][1], texts):
                    found.add(index)
        sharers = min((self._by_sentence.get(s, []) for s in chain(*values)), key=len, default=[])
        if len(sharers) <= MAX_SHARERS:
            around = [index for index in sharers if _is_inside(values, self._parts[index][0])]
            # Text that several tasks share is an instruction, so it identifies none of them.
            if len({self._tasks[index].prompt for index in around}) == 1:
                found.update(around)
        return found

    def _is_in_file(self, row: Fingerprint) -> bool:
        return row.row in self._rows or row.key in self._other_keys

    @cached_property
    def _tasks(self) -> dict[int, Fingerprint]:
        return {index: self._file[index] for index in self._indices}

    @cached_property
    def _rows(self) -> set[int]:
        return set(self._file.column("row"))

    @cached_property
    def _other_keys(self) -> set[int]:
        return set(self._file.column("key")) - {task.key for task in self._tasks.values()}

    @cached_property
    def _by_hash(self) -> dict[int, list[int]]:
        """A task stands for every row of its file that gives the same prompt, since another
        template or `map` may train on any of them."""
        prompts, rows = self._file.column("prompt"), self._file.column("row")
        found = _index((index, {rows[index], prompts[index]}) for index in self._indices)
        for row, prompt in zip(rows, prompts, strict=True):
            if prompt in found and row not in found:
                found[row] = found[prompt]
        return found

    @cached_property
    def _by_image(self) -> dict[int, list[int]]:
        """A task's own images are those of its images that the fewest prompts of its file have,
        since the others are examples or decoration. A common image is no task's own."""
        images, counts = self._file.images, _prompts_by_image(self._file)
        common = common_images(self._file)

        def own(index: int) -> set[int]:
            fewest = min(counts[image] for image in images[index])
            return {image for image in images[index] if counts[image] == fewest} - common

        return _index((index, own(index)) for index in self._indices if index in images)

    @cached_property
    def _by_question(self) -> dict[int, list[int]]:
        return _index((index, [self._tasks[index].question]) for index in self._parts)

    @cached_property
    def _by_sentence(self) -> dict[int, list[int]]:
        return _index((index, set(chain(*texts))) for index, (texts, _) in self._parts.items())

    @cached_property
    def _by_rarest_sentence(self) -> dict[int, list[int]]:
        def rarest(values: list[Sentences]) -> int:
            return min(chain(*values), key=lambda sentence: len(self._by_sentence[sentence]))

        found = _index((index, [rarest(v)]) for index, (_, v) in self._parts.items() if v)
        return {sentence: own for sentence, own in found.items() if len(own) <= MAX_SHARERS}

    @cached_property
    def _parts(self) -> dict[int, tuple[list[Sentences], list[Sentences]]]:
        """The texts and values of each task that can be matched by its sentences.

        If the file asks one question under several system messages, those are part of the task,
        which then matches only an equal row or prompt."""
        asked = {task.question for task in self._tasks.values()}
        pairs = zip(self._file.column("question"), self._file.column("prompt"), strict=True)
        prompts = Counter(question for question, _ in {p for p in pairs if p[0] in asked})
        return {
            i: _texts_and_values(task)
            for i, task in self._tasks.items()
            if prompts[task.question] == 1
        }


def most_kept_together(prompts: int) -> int:
    """An image that more than this many of a file's prompts share is common."""
    return max(1, min(max(KEPT_TOGETHER, prompts // KEPT_TOGETHER_ONE_IN), prompts // 2))


def common_images(file: Fingerprints) -> set[int]:
    """The images that very many prompts share, such as a logo or a few-shot example."""
    if not file.images:
        return set()
    most = most_kept_together(len(set(file.column("prompt"))))
    return {image for image, count in _prompts_by_image(file).items() if count > most}


def _prompts_by_image(file: Fingerprints) -> Counter[int]:
    uses = {(file[index].prompt, image) for index, own in file.images.items() for image in own}
    return Counter(image for _, image in uses)


def with_trained_images(
    file: Fingerprints, indices: Iterable[int], training: Iterable[Fingerprint]
) -> list[int]:
    """Those of the tasks that have only images which are trained on, with whatever text."""
    trained = {image for row in training for image in row.images} if file.images else set()
    return [i for i in indices if i in file.images and trained.issuperset(file.images[i])]


def _texts_and_values(row: Fingerprint) -> tuple[list[Sentences], list[Sentences]]:
    """The texts in which to look for another row, and the values by which this row is found."""
    runs = [list(run) for is_end, run in groupby(row.sentences, END_OF_TEXT.__eq__) if not is_end]
    values = (
        runs
        if list(row.sentences[-2:]) == [END_OF_TEXT, END_OF_TEXT] and len(runs) == 1
        else runs[1:]
    )
    return [*runs[:1], list(chain(*values))], values


def _is_inside(values: Sequence[Sentences], texts: Iterable[Sentences]) -> bool:
    return any(_holds_in_order(text, values) for text in texts)


def _holds_in_order(text: Sentences, values: Sequence[Sentences]) -> bool:
    start = 0
    for value in values:
        places = (n for n in range(start, len(text)) if text[n] == value[0])
        place = next((n for n in places if text[n : n + len(value)] == value), None)
        if place is None:
            return False
        start = place + len(value)
    return True


def _index(entries: Iterable[tuple[int, Iterable[int]]]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    for index, hashes in entries:
        for each in hashes:
            found[each].append(index)
    return found
