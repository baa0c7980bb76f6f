"""Pins the model's revision and the held-out split, so that a resume or a later evaluation gets the same ones.

A later launch then gets the same model, and
a later evaluation, however large, can't reach rows that were trained on.
"""

from orchestrator.config.environment import RowsConfig
from orchestrator.config.environments.games import WordleConfig
from orchestrator.config.run import to_toml
from orchestrator.config.section import HubData
from orchestrator.data.readers import rows_hash
from orchestrator.data.splits import SplitRecord
from orchestrator.errors import InputError
from orchestrator.stages.resources import Resources
from orchestrator.store.inputs import hub_sources


def pin_run(resources: Resources, splits: SplitRecord, **fields: object) -> None:
    """Saves the config and the `splits`, with further `fields` of `run.json`."""
    hub_hashes = _hub_hashes(resources)  # the last check that may refuse the run
    config, provenance = resources.run.config, _provenance(resources)
    stages = [resources.run.for_stage(view.name) for view in config.views]
    sizes = [[len(each.eval_tasks) for each in stage.environments] for stage in stages]
    for stage, held_out in zip(stages, sizes, strict=True):
        if (commit := provenance["model_revision"]) and not resources.base.is_folder:
            stage.config.model.revision = commit
        for settings, tasks in zip(stage.config.environment, held_out, strict=True):
            match settings:
                case RowsConfig(train=str() | HubData(), eval=None) | WordleConfig(words=str()):
                    settings.held_out = tasks
    splits.save(resources.folder)
    fields |= {"has_splits": True, "hub_hashes": hub_hashes, **provenance}
    resources.folder.save_config(to_toml(config), **fields)


def _provenance(resources: Resources) -> dict[str, str | None]:
    if resources.config.topology.is_remote:
        return dict.fromkeys(("model_revision", "device", "dtype"))
    return {
        "model_revision": resources.base.commit(),
        "device": resources.device_type(),
        "dtype": str(resources.dtype).removeprefix("torch."),
    }


def _hub_hashes(resources: Resources) -> dict[str, str]:
    hashes = {str(source): rows_hash(source) for source in hub_sources(resources.run.config)}
    earlier = resources.folder.run().get("hub_hashes", {})
    if faults := [
        f"the rows of {name} on the hub have changed since the run last ran; pin its `revision`, "
        "or pass --force to go on with the new ones"
        for name, checksum in hashes.items()
        if earlier.get(name, checksum) != checksum
    ]:
        raise InputError("\n".join(faults))
    return hashes
