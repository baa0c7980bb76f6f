"""Rows of a data set on the Hugging Face hub."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config.section import HubData
from orchestrator.data.rows import RawRow, UnreadableFileError
from orchestrator.errors import describe_error, missing_extra
from orchestrator.heartbeat import writing_to

COMMIT = re.compile("[0-9a-f]{7,40}")


def read_hub(source: HubData) -> Iterator[RawRow]:
    try:
        import datasets
    except ImportError:
        raise missing_extra("datasets", extra="data") from None
    from huggingface_hub import constants

    from orchestrator.data.arrow import BATCH_ROWS, read_batches

    if source.revision and Path(source.hub).is_dir():
        raise UnreadableFileError(
            None, "`hub` names a folder, which has no revisions; remove `revision`"
        )
    downloads = Path(constants.HF_HUB_CACHE, f"datasets--{source.hub.replace('/', '--')}")
    try:
        with writing_to(downloads, Path(datasets.config.HF_DATASETS_CACHE)):
            builder = datasets.load_dataset_builder(
                source.hub, source.subset, revision=source.revision
            )
            builder = _at_revision(builder, source, downloads / "refs")
            builder.download_and_prepare()
            dataset = builder.as_dataset(split=source.split)
        yield from read_batches(dataset.with_format("arrow").iter(BATCH_ROWS))
    except UnreadableFileError:
        raise
    except Exception as error:  # the library, its HTTP client and its readers share no base class
        raise UnreadableFileError(
            None,
            f"the data set can't be loaded ({describe_error(error):.500}); check `hub`, `subset`, "
            "`split` and `revision`, the network, and HF_TOKEN if it is gated",
        ) from None


def _at_revision(builder: Any, source: HubData, refs: Path) -> Any:
    """Where `datasets` can't reach the hub, it takes the version in its cache that was written
    last, whatever the revision. The cache names each version's folder after its commit."""
    from datasets.packaged_modules.cache.cache import Cache

    if not source.revision or not isinstance(builder, Cache):
        return builder
    ref = refs / source.revision
    commit = ref.read_text().strip() if ref.is_file() else source.revision
    versions = Path(builder.cache_dir).parents[1].glob("*/*/dataset_info.json")
    found = [each.parent for each in versions if each.parent.name.startswith(commit)]
    found = [each for each in found if not each.suffix]  # or it is still being written
    if not COMMIT.fullmatch(commit) or len(found) != 1:
        raise UnreadableFileError(
            None,
            f"the hub can't be reached, and the revision `{source.revision}` is not in the cache; "
            "load it once with the network",
        )
    return Cache(
        repo_id=source.hub,
        dataset_name=builder.dataset_name,
        config_name=builder.config.name,
        version=found[0].parent.name,
        hash=found[0].name,
    )
