"""Decides what a run does with the images in its rows, from its models' `config.json`."""

from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.data.image_record import ImageRecord
from orchestrator.data.run_images import ImageRules, RunImages, UsualColumns
from orchestrator.images.files import has_pillow
from orchestrator.models.support import sees_images
from orchestrator.store.layout import IMAGES_FOLDER, run_that_saved
from orchestrator.validation.model import read_other_json

if TYPE_CHECKING:
    from orchestrator.store.run_folder import RunFolder


def image_rules(config: Config, path: Path, is_launched: bool = False) -> ImageRules:
    """One answer holds for all stages, since they share their tasks. `path` is the config's file,
    which may be that of a run. Raises `InputError` if that run is damaged."""
    saved_by = run_that_saved(path.absolute())
    run = _run_that_read_rows(saved_by) if saved_by else None
    record = ImageRecord.of(run) if run else ImageRecord()
    sights = {_sees(view.settings) for view in config.views}
    if sights == {False}:
        return ImageRules(UsualColumns.TEXT_MODEL).finding(record)
    if run and not record.working_folder and not (run / IMAGES_FOLDER).is_dir():
        return ImageRules(UsualColumns.OLDER_RUN)
    is_for_text = not (record.working_folder or has_pillow())
    if all(view.settings.topology.is_remote for view in config.views):
        usual = UsualColumns.NO_PILLOW if is_for_text else UsualColumns.SHOWN_IF_PRESENT
    elif is_launched or True in sights:
        usual = UsualColumns.SHOWN_IF_PRESENT if is_for_text else UsualColumns.SHOWN
    else:
        usual = UsualColumns.SHOWN_IF_READABLE
    return ImageRules(usual).finding(record)


def images_of_run(config: Config, folder: "RunFolder") -> RunImages:
    return RunImages(image_rules(config, folder.config, is_launched=True))


def _sees(settings: Settings) -> bool | None:
    """An endpoint is taken to see, until it refuses an image."""
    if settings.topology.is_remote:
        return True
    model = settings.model
    return sees_images(read_other_json(model.base, model.revision, may_download=False))


def _run_that_read_rows(run: Path, follows: bool = True) -> Path | None:
    """A run that is launched from another's config has that one's tasks."""
    from orchestrator.store.run_folder import RunFolder

    record = RunFolder.open(run).run()
    if "preflight" in record["finished_jobs"] or ImageRecord.of(run).working_folder:
        return run
    earlier = run_that_saved(Path(record["config_file"])) if follows else None
    return _run_that_read_rows(earlier, follows=False) if earlier else None
