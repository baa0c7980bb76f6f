from unittest.mock import MagicMock

import pytest

from orchestrator.config.section import HubData
from orchestrator.data.hub import read_hub


@pytest.mark.extras
def test_the_hub_is_asked_for_the_subset_and_revision_named(monkeypatch):
    library = MagicMock()
    monkeypatch.setattr("datasets.load_dataset_builder", library.load_dataset_builder)
    list(read_hub(HubData(hub="a/b", subset="main", split="test", revision="v1")))
    library.load_dataset_builder.assert_called_once_with("a/b", "main", revision="v1")
    library.load_dataset_builder().as_dataset.assert_called_once_with(split="test")
