import pytest

from orchestrator.errors import InputError
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.sweeps.trial_folders import open_trial, require_unchanged
from orchestrator.validation.runner import plan_or_raise, validate_config


@pytest.mark.extras
def test_a_trial_continues_after_one_of_its_values_has_ceased_to_be_the_default(sweep_config):
    path = sweep_config("")

    def planned(concurrency):
        return plan_or_raise(
            validate_config(path, [f"rollout.concurrency={concurrency}"], "launch")
        )

    folder = RunFolder(path.parent / "sweep" / "trial")
    with open_trial(folder, SweepFolder(path.parent / "sweep"), [path], *planned(64)) as run:
        record = run.folder.run()["sweep"]
        del record["settings"]["rollout.concurrency"]  # defaults are not recorded
        run.folder.update_run(sweep=record)
    require_unchanged(folder, planned(64)[0])
    with pytest.raises(InputError, match=r"rollout\.concurrency"):
        require_unchanged(folder, planned(8)[0])
