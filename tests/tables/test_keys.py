import sys
from unittest.mock import MagicMock

import pytest

from orchestrator.config.data import HubData
from orchestrator.tables.hub import read_hub


@pytest.mark.extras
def test_the_hub_is_asked_for_the_subset_and_revision_named(monkeypatch, tmp_path):
    library = MagicMock(**{"config.HF_DATASETS_CACHE": tmp_path})
    monkeypatch.setitem(sys.modules, "datasets", library)
    list(read_hub(HubData(hub="a/b", subset="main", split="test", revision="v1")))
    library.load_dataset.assert_called_once_with("a/b", "main", split="test", revision="v1")
