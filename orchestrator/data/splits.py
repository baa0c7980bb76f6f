"""Chooses the rows to hold out of training, and records that split in the run folder."""

import json
import random
from array import array
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.data.fingerprints import Fingerprint, Fingerprints
from orchestrator.data.overlap import OverlapIndex, most_kept_together
from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.layout import SPLITS_FILE

if TYPE_CHECKING:
    from orchestrator.store.run_folder import RunFolder

DEFAULT_HELD_OUT_SHARE = 0.1
KEY_RANGE = 2**64
INDEXED_AT_ONCE = 50_000
NOTHING_TO_HOLD_OUT = (
    "there is only one distinct prompt, so none can be held out; "
    "add rows, check `prompt` (for an agent, `task_columns`), or name an `eval` file"
)


class Split(NamedTuple):
    """The indices of the rows on each side."""

    train: Sequence[int]
    held_out: Sequence[int]
    """One row for each prompt, in the order in which they are evaluated."""


class EarlierSplit(NamedTuple):
    """The rows that earlier runs held out and trained on."""

    held_out: Fingerprints | None = None
    trained: Sequence[Fingerprints] = ()


NO_EARLIER_SPLIT = EarlierSplit()


def split_rows(
    rows: Fingerprints,
    size: float | None,
    earlier: EarlierSplit = NO_EARLIER_SPLIT,
    limit: int | None = None,
) -> Split:
    """Holds out `size` prompts or, if `size` is below 1, that share of them.

    Rows with the same prompt stay on one side, and so do prompts that share an image, which are
    ranked by that. At least one prompt is held out, and at most half.
    A share takes the prompts whose keys fall in that share of the key range, so no row's side
    depends on other rows. A count takes the lowest keys. Rows that an earlier run held out come
    first, and the rest are chosen from rows that no earlier run trained on."""
    size = size or DEFAULT_HELD_OUT_SHARE
    keys = _keys_by_prompt(rows)
    first_rows = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
    if len(first_rows) < 2:
        return Split(range(len(rows)), ())
    kept = _held_out_before(rows, keys, earlier.held_out)
    room = min(max(len(first_rows) // 2, len(kept)), len(first_rows) - 1, limit or len(rows))
    count = min(int(size), room)
    free = sorted(key for key in first_rows if key not in kept)
    image_keys = _image_keys(rows, keys, len(first_rows))

    def rank(key: int) -> int:
        return image_keys.get(key, key)

    if image_keys:
        free.sort(key=rank)
    if size < 1:
        wanted = free[: bisect_left(free, size * KEY_RANGE, key=rank)]
        chosen = [*kept, *_never_trained(wanted, first_rows, rows, earlier)][:room]
    else:
        chosen = list(kept)[:count]
    if (missing := max(count, 1) - len(chosen)) > 0:
        chosen += islice(_never_trained(free, first_rows, rows, earlier), missing)
        # If every row has been trained on, there is still a set, and its overlap is reported.
        chosen = chosen or free[:missing]
    ranks = set(map(rank, chosen))
    taken = {*chosen, *(key for key, image in image_keys.items() if image in ranks)}
    if len(taken) == len(first_rows):  # an earlier split had every image on both sides
        taken = set(chosen)
    train = array("q", (index for index, key in enumerate(keys) if key not in taken))
    return Split(train, array("q", (first_rows[key] for key in chosen)))


def split_by_position(prompts: Sequence[int], wanted: int | None) -> Split:
    """For tasks that have only a number, and for runs from before splits depended on content."""
    distinct = list(dict.fromkeys(prompts))
    random.Random(0).shuffle(distinct)
    count = min(wanted or max(1, len(distinct) // 10), len(distinct) // 2)
    first_rows = dict.fromkeys(distinct[:count], -1)
    train = array("q")
    for index, prompt in enumerate(prompts):
        if prompt not in first_rows:
            train.append(index)
        elif first_rows[prompt] < 0:
            first_rows[prompt] = index
    return Split(train, array("q", first_rows.values()))


def _keys_by_prompt(rows: Fingerprints) -> Sequence[int]:
    """Each row's key. Rows whose different values render the same prompt share the lowest key, and
    so do copies of one row that a `map` has turned into different prompts."""
    prompts, sources = rows.column("prompt"), rows.column("row")
    keys = _lowest_by(prompts, rows.column("key"))
    if len(set(sources)) < len(sources):
        while (joined := _lowest_by(sources, keys)) != keys:
            keys = _lowest_by(prompts, joined)
    return keys


def _image_keys(rows: Fingerprints, keys: Sequence[int], prompts: int) -> dict[int, int]:
    """By a prompt's key, one number for all the prompts that shared images connect it with.

    An image that very many share, such as a logo or the one map that all ask about, connects none,
    since holding it out would cost too much of the training."""
    most = most_kept_together(prompts)
    uses = {(keys[index], image) for index, own in rows.images.items() for image in own}
    counts = Counter(image for _, image in uses)
    parents = {image: image for image, count in counts.items() if count <= most}

    def lowest(image: int) -> int:
        while parents[image] != image:
            parents[image] = parents[parents[image]]
            image = parents[image]
        return image

    first: dict[int, int] = {}
    for key, image in uses:
        if image in parents:
            low, high = sorted((lowest(image), lowest(first.setdefault(key, image))))
            parents[high] = low
    found = {key: lowest(image) for key, image in first.items()}
    sizes = Counter(found.values())
    return {key: image for key, image in found.items() if sizes[image] <= most}


def _lowest_by(groups: Sequence[int], keys: Sequence[int]) -> Sequence[int]:
    lowest = dict[int, int]()
    for group, key in zip(groups, keys, strict=True):
        lowest[group] = min(key, lowest.get(group, key))
    return array("Q", map(lowest.__getitem__, groups))


def _held_out_before(
    rows: Fingerprints, keys: Sequence[int], held_out: Fingerprints | None
) -> dict[int, None]:
    """The keys of the rows that were held out before, in their order.

    A row is recognised by its key or, if the template now reads other columns, by its cells."""
    if not held_out:
        return {}
    places: dict[int, int] = {}
    for place, row in enumerate(held_out):  # several stages may have held out one row
        places.setdefault(row.key, place)
        places.setdefault(row.row, place)
    found = (
        (places[each], key)
        for field in ("key", "row")
        for each, key in zip(rows.column(field), keys, strict=True)
        if each in places
    )
    return dict.fromkeys(key for _, key in sorted(found))


def _never_trained(
    keys: list[int], first_rows: dict[int, int], rows: Fingerprints, earlier: EarlierSplit
) -> Iterator[int]:
    if not earlier.trained:
        yield from keys
        return
    known = {key for trained in earlier.trained for key in trained.column("key")}
    unknown = (key for key in keys if key not in known)
    while some := list(islice(unknown, INDEXED_AT_ONCE)):
        overlap = OverlapIndex(rows, (first_rows[key] for key in some))
        seen = {index for index, _ in overlap.pairs(chain(*earlier.trained))}
        yield from (key for key in some if first_rows[key] not in seen)


# The record in the run folder

BASE_MODEL = ""
"""Stands in for a stage's name: the training that produced the run's base model."""


@dataclass
class SplitRecord:
    """What a run held out and trained on. It is saved for resumes and for runs that follow it."""

    held_out: dict[str, Fingerprints] = field(default_factory=dict)
    """By the name of an environment, or by `validation_name`."""
    trained: dict[str, Fingerprints] = field(default_factory=dict)
    """By stage, in the order of the stages."""
    positions: dict[str, list["array[int]"]] = field(default_factory=dict)
    """For a run whose task ids are positions: the content ids of each file, by `positions_key`."""

    def add_trained(self, stage: str, rows: Iterable[Fingerprint]) -> None:
        own = self.trained.setdefault(stage, Fingerprints())
        hashes = map(hash, zip(own.column("row"), own.column("prompt"), strict=True))
        known = {each: index for index, each in enumerate(hashes)}
        for row in rows:
            if (index := known.get(hash((row.row, row.prompt)))) is None:
                own.append(row)
            elif row.images:  # an older record lacks them
                own.images[index] = row.images

    def save(self, folder: "RunFolder") -> None:
        document = {
            "held_out": {name: _to_base64(rows.to_bytes()) for name, rows in self.held_out.items()},
            "trained": {name: _to_base64(rows.to_bytes()) for name, rows in self.trained.items()},
            "positions": {
                name: [_to_base64(ids.tobytes()) for ids in own]
                for name, own in self.positions.items()
            },
        }
        if images := {n: rows.images_to_bytes() for n, rows in self.trained.items() if rows.images}:
            document["images"] = {name: _to_base64(own) for name, own in images.items()}
        files.write_json(folder.path / SPLITS_FILE, document)

    @classmethod
    def load(cls, folder: "RunFolder") -> "SplitRecord | None":
        file = folder.path / SPLITS_FILE
        try:
            document = json.loads(file.read_bytes())
            return cls(
                {
                    name: _fingerprints_from_base64(text)
                    for name, text in document["held_out"].items()
                },
                {
                    name: _fingerprints_from_base64(text, document.get("images", {}).get(name, ""))
                    for name, text in document["trained"].items()
                },
                {
                    name: [array("Q", b64decode(text)) for text in own]
                    for name, own in document["positions"].items()
                },
            )
        except FileNotFoundError:
            if not folder.run().get("has_splits"):
                return None
            problem = "is missing"
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "is damaged"
        raise InputError(
            f"{file} {problem}, and it says which rows that run trained on; put it back, or launch "
            "a new run"
        )


def first_inputs(run: dict[str, Any]) -> dict[str, Any]:
    """What to keep in `run.json` before a resume replaces the config and the data.

    A run without a split record needs its first inputs, to reconstruct the split from them."""
    if run.get("has_splits") or "first_inputs" in run or "preflight" not in run["finished_jobs"]:
        return {}
    keys = ("config_snapshot", "data_hashes", "hub_hashes")
    return {"first_inputs": {key: run.get(key, {}) for key in keys}}


def positions_key(environment: str, split: str) -> str:
    return f"{environment}/{split}"


def _to_base64(content: bytes) -> str:
    return b64encode(content).decode()


def _fingerprints_from_base64(text: str, images: str = "") -> Fingerprints:
    return Fingerprints.from_bytes(b64decode(text), b64decode(images))
