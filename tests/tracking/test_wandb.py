import runpy
import shutil
import sys
from unittest.mock import Mock

from orchestrator.store.run_folder import RunFolder
from tests.project import ROOT


def test_wandb_is_told_where_the_run_belongs(tmp_path, monkeypatch):
    folder = RunFolder(shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run"))
    own = "\n[tracking.wandb]\nproject = 'p'\nentity = 'e'\ngroup = 'g'\nmode = 'offline'\n"
    folder.save_config(folder.saved_config() + own)
    library = Mock(**{"init.return_value.summary": {}})
    monkeypatch.setitem(sys.modules, "wandb", library)
    monkeypatch.setenv("WANDB_MODE", "online")
    runpy.run_path(ROOT / "orchestrator/tracking/wandb.py")["Wandb"](folder)
    expected = {"project": "p", "entity": "e", "group": "g", "resume": None}
    assert library.init.call_args.kwargs.items() >= expected.items()
