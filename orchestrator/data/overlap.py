"""Finds the evaluation tasks that are also trained on, whatever the template."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby

from orchestrator.data.fingerprints import END_OF_TEXT, Fingerprint, Fingerprints
from orchestrator.heartbeat import beat

MAX_SHARERS = 50
"""A sentence that more tasks share can't tell which of them a training row holds."""

Text = list[int]
"""The hash of each sentence."""


class OverlapIndex:
    """Some tasks of one file, indexed so that training rows can be streamed past them.

    A training row matches a task if it is the same row, has the same prompt under any system
    message, or if all the values that fill in one of the two are whole sentences of the other."""

    def __init__(self, file: Fingerprints, indices: Iterable[int]) -> None:
        self._file, self._indices = file, array("q", indices)

    def pairs(self, training: Iterable[Fingerprint]) -> Iterator[tuple[int, int]]:
        """The index of a task in its file, and the position in `training` of a row like it."""
        for position, row in enumerate(training):
            beat()
            found = {*self._by_hash.get(row.row, ()), *self._by_hash.get(row.prompt, ())}
            # The rows of one file are different tasks, however alike they are.
            if not self._is_in_file(row):
                found |= self._alike(row)
            for index in sorted(found):
                yield index, position

    def _alike(self, row: Fingerprint) -> set[int]:
        found = set(self._by_question.get(row.question, ()))
        rare = self._by_rarest_sentence.keys() & row.sentences
        last = next(filter(END_OF_TEXT.__ne__, reversed(row.sentences)), END_OF_TEXT)
        if not rare and last not in self._by_sentence:  # so neither can be inside the other
            return found
        texts, values = _read(row)
        for sentence in rare:
            for index in self._by_rarest_sentence[sentence]:
                if _is_inside(self._read[index][1], texts):
                    found.add(index)
        sharers = min((self._by_sentence.get(s, []) for s in chain(*values)), key=len, default=[])
        if len(sharers) <= MAX_SHARERS:
            around = [index for index in sharers if _is_inside(values, self._read[index][0])]
            # What several tasks have in common is an instruction, and none of them.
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
        tasks = zip(self._indices, self._file.at(self._indices), strict=True)
        return _index((index, {task.row, task.prompt}) for index, task in tasks)

    @cached_property
    def _by_question(self) -> dict[int, list[int]]:
        return _index((index, [self._tasks[index].question]) for index in self._read)

    @cached_property
    def _by_sentence(self) -> dict[int, list[int]]:
        return _index((index, set(chain(*texts))) for index, (texts, _) in self._read.items())

    @cached_property
    def _by_rarest_sentence(self) -> dict[int, list[int]]:
        def rarest(values: list[Text]) -> int:
            return min(chain(*values), key=lambda sentence: len(self._by_sentence[sentence]))

        found = _index((index, [rarest(v)]) for index, (_, v) in self._read.items() if v)
        return {sentence: own for sentence, own in found.items() if len(own) <= MAX_SHARERS}

    @cached_property
    def _read(self) -> dict[int, tuple[list[Text], list[Text]]]:
        """Without the tasks whose question the file asks under several system messages. There
        the system message holds part of the task, so only an equal row or prompt matches."""
        asked = {task.question for task in self._tasks.values()}
        pairs = zip(self._file.column("question"), self._file.column("prompt"), strict=True)
        prompts = Counter(question for question, _ in {p for p in pairs if p[0] in asked})
        return {i: _read(task) for i, task in self._tasks.items() if prompts[task.question] == 1}


def _read(row: Fingerprint) -> tuple[list[Text], list[Text]]:
    """The texts that another row may be found in, and the values that this one is found by."""
    runs = [list(run) for is_end, run in groupby(row.sentences, END_OF_TEXT.__eq__) if not is_end]
    values = (
        runs
        if list(row.sentences[-2:]) == [END_OF_TEXT, END_OF_TEXT] and len(runs) == 1
        else runs[1:]
    )
    return [*runs[:1], list(chain(*values))], values


def _is_inside(values: Sequence[Text], texts: Iterable[Text]) -> bool:
    return any(_holds_in_order(text, values) for text in texts)


def _holds_in_order(text: Text, values: Sequence[Text]) -> bool:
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
