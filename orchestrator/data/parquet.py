"""Rows as Parquet."""

from collections.abc import Iterator
from typing import BinaryIO

from orchestrator.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, RawRow, UnreadableFileError
from orchestrator.errors import missing_extra

PARQUET_SIGNATURE = b"PAR1"
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS


def read_parquet(file: BinaryIO) -> Iterator[RawRow]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("pyarrow", extra="data") from None
    from orchestrator.data.arrow import BATCH_ROWS, read_batches

    try:
        table = pyarrow.parquet.ParquetFile(file)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > MAX_ROW_BYTES * max(1, group.num_rows):
                raise UnreadableFileError(None, TOO_LARGE)  # known without unpacking it
        yield from read_batches(table.iter_batches(BATCH_ROWS, use_threads=False))
    except (
        pyarrow.ArrowException,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
    ) as e:
        raise UnreadableFileError(
            None, f"can't be read as Parquet ({str(e).strip():.200}); copy or write it again"
        ) from None
