"""Reads rows from Parquet files and hub data sets, which both arrive as Arrow batches.

Their libraries belong to the `data` extra, so they are imported only when needed."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.config.section import HubData, is_saved_data_set
from orchestrator.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    FileMessage,
    RawRow,
    UnreadableFileError,
    exceeds,
    list_names,
    value_to_text,
)
from orchestrator.errors import describe_error, missing_extra
from orchestrator.heartbeat import writing_to

PARQUET_SIGNATURE = b"PAR1"
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
BATCH_ROWS = 256
BATCH_BYTES = 8 * 2**20


def read_parquet(file: BinaryIO) -> Iterator[RawRow]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("pyarrow", extra="data") from None

    errors = (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, OverflowError)
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        row_bytes = 0
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > MAX_ROW_BYTES * max(1, group.num_rows):
                raise UnreadableFileError(None, TOO_LARGE)  # known without decompressing it
            row_bytes = max(row_bytes, group.total_byte_size // max(1, group.num_rows))
        yield from _read_batches(table.iter_batches(_batch_rows(row_bytes), use_threads=False))
    except errors as error:
        raise UnreadableFileError(
            None, f"cannot be read as Parquet ({str(error).strip():.200}); copy or write it again"
        ) from None


def read_hub(source: HubData) -> Iterator[RawRow]:
    try:
        import datasets
    except ImportError:
        raise missing_extra("datasets", extra="data") from None
    from huggingface_hub import constants

    if source.revision and Path(source.hub).is_dir():
        raise UnreadableFileError(
            None, "`hub` names a folder, which has no revisions; remove `revision`"
        )
    downloads = Path(constants.HF_HUB_CACHE, f"datasets--{source.hub.replace('/', '--')}")
    try:
        with writing_to(downloads, Path(datasets.config.HF_DATASETS_CACHE)):
            is_saved = is_saved_data_set(Path(source.hub))
            dataset = _load_saved(source) if is_saved else _load(source, downloads / "refs")
        rows = _batch_rows(int(dataset.data.nbytes) // max(1, len(dataset)))
        yield from _read_batches(dataset.with_format("arrow").iter(rows))
    except UnreadableFileError:
        raise
    except Exception as error:  # the library, its HTTP client and its readers share no base class
        raise UnreadableFileError(
            None,
            f"the data set cannot be loaded ({describe_error(error):.500}); check `hub`, `subset`, "
            "`split` and `revision`, the network, and HF_TOKEN if it is gated",
        ) from None


def _load(source: HubData, refs: Path) -> Any:
    import datasets

    builder = datasets.load_dataset_builder(source.hub, source.subset, revision=source.revision)
    builder = _pin_cached_revision(builder, source, refs)
    builder.download_and_prepare()
    return builder.as_dataset(split=source.split)


def _load_saved(source: HubData) -> Any:
    """Loads what `save_to_disk` wrote. A single data set is the split `train`."""
    import datasets

    saved = datasets.load_from_disk(source.hub)
    splits = saved if isinstance(saved, dict) else {"train": saved}
    if source.subset or source.split not in splits:
        problem = "no subsets" if source.subset else f"only the whole of {list_names([*splits])}"
        raise UnreadableFileError(None, f"`save_to_disk` wrote this folder, which has {problem}")
    return splits[source.split]


def _batch_rows(row_bytes: int) -> int:
    """Rows with images are read a few at a time."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))


def _pin_cached_revision(builder: Any, source: HubData, refs: Path) -> Any:
    """Offline, `datasets` ignores the revision and loads the version that it cached last.

    Its cache names each version's folder after the commit, so the right one can be chosen here."""
    from datasets.packaged_modules.cache.cache import Cache

    if not source.revision or not isinstance(builder, Cache):
        return builder
    ref = refs / source.revision
    commit = ref.read_text().strip() if ref.is_file() else source.revision
    versions = Path(builder.cache_dir).parents[1].glob("*/*/dataset_info.json")
    found = [each.parent for each in versions if each.parent.name.startswith(commit)]
    found = [each for each in found if not each.suffix]  # one with a suffix is still being written
    if not re.fullmatch("[0-9a-f]{7,40}", commit) or len(found) != 1:
        raise UnreadableFileError(
            None,
            f"the hub cannot be reached, and the revision `{source.revision}` is not in the cache; "
            "load it once with the network",
        )
    return Cache(
        repo_id=source.hub,
        dataset_name=builder.dataset_name,
        config_name=builder.config.name,
        version=found[0].parent.name,
        hash=found[0].name,
    )


def _read_batches(batches: Iterable[Any]) -> Iterator[RawRow]:
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=value_to_text)
    number = 0
    for batch in batches:
        names = batch.schema.names
        for name, count in Counter(names).items():
            if count > 1:
                message = f"{count} columns are named `{name:.60}`; rename one"
                raise UnreadableFileError(None, message)
        for values in zip(*map(_to_list, batch.columns), strict=True):
            number += 1
            text = encoder.encode(dict(zip(names, values, strict=True)))
            is_too_large = exceeds(text, MAX_ROW_CHARACTERS)
            yield FileMessage(number, TOO_LARGE) if is_too_large else (number, text)


def _to_list(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_float32(column.type):  # widened directly, 0.1 would be 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist(maps_as_pydicts="strict"))
