"""The way back from a resume whose changes preflight refuses."""

from pathlib import Path

from orchestrator.store import files
from orchestrator.store.layout import RUN_FILE
from orchestrator.store.run_folder import RunFolder


class Retreat:
    def __init__(self, folder: RunFolder, aside: Path) -> None:
        """Before anything is changed. `aside` is where the resume would put the old scores."""
        self._results, self._aside = folder.results, aside
        settings = folder.path / RUN_FILE, folder.config, folder.plan
        rewritten = (*settings, folder.summary, folder.report, folder.page)
        self._contents = {file: file.read_bytes() for file in rewritten if file.is_file()}

    def take(self) -> None:
        """The scores come last, so that no kill can leave them under the new config."""
        for file, content in self._contents.items():
            with files.atomically(file) as draft:
                draft.write_bytes(content)
        self._results.take_evaluations_back(self._aside)
