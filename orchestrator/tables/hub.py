"""Rows of a data set on the Hugging Face hub."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.data import HubData
from orchestrator.errors import describe, missing_extra
from orchestrator.heartbeat import writing_to
from orchestrator.tables.entries import Entry, UnreadableError


def read_hub(source: HubData) -> Iterator[Entry]:
    try:
        import datasets
    except ImportError:
        raise missing_extra("datasets", extra="data") from None
    from huggingface_hub import constants

    from orchestrator.tables.arrow import BATCH_ROWS, read_batches

    downloads = Path(constants.HF_HUB_CACHE, f"datasets--{source.hub.replace('/', '--')}")
    try:
        with writing_to(downloads, Path(datasets.config.HF_DATASETS_CACHE)):
            dataset = datasets.load_dataset(
                source.hub, source.subset, split=source.split, revision=source.revision
            )
        yield from read_batches(dataset.with_format("arrow").iter(BATCH_ROWS))
    except Exception as error:  # the library, its HTTP client and its readers share no base class
        raise UnreadableError(
            None,
            f"the data set can't be loaded ({describe(error):.500}); check `hub`, `subset`, "
            "`split` and `revision`, the network, and HF_TOKEN if it is gated",
        ) from None
