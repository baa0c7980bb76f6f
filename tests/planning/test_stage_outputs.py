"""What `validate` and `plan` make of `stage:NAME`."""

import pytest

from orchestrator.launch.slurm.script import plan_batch_jobs
from orchestrator.planning.job_keys import job_keys
from orchestrator.validation.runner import plan_or_raise, validate_config
from tests.configs import faults, model_folder, plan, write
from tests.project import write_lines

GRADERS = "environment.graders=[{kind='reward_model', model='stage:reward_model'}]"
GENERATE, RL = "kind='generate'", "kind='rl'"
SFT, REWARD_MODEL = (
    "kind='sft', data='stage:generate'",
    "kind='reward_model', data='stage:generate'",
)
OWN_GRADERS = f"{GENERATE}, environment.graders=[{{kind='exact'}}]"


def stages(*tables):
    return f"stages=[{', '.join(f'{{{each}}}' for each in tables)}]"


PIPELINE = stages(GENERATE, SFT, REWARD_MODEL, f"{RL}, {GRADERS}", "kind='export'")


@pytest.fixture
def config(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    write_lines(tmp_path / "train.jsonl", [{"prompt": str(n), "answer": n} for n in range(100)])
    return write(
        tmp_path / "c.toml",
        """
        [model]
        base = "./model"
        [environment]
        kind = "dataset"
        train = "train.jsonl"
        graders = [{ kind = "exact" }]
        """,
    )


def problems(config, *overrides):
    found = faults(config, *overrides)
    return [f"{each['key']}: {each['message']}" for each in found if each["severity"] != "note"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([stages(GENERATE, "kind='sft', data='stage:genrate'")], "stages.1.data: no stage is named `genrate`; did you mean `generate`"),
        ([stages(GENERATE, "kind='sft', data='stage:x'")], "no stage is named `x`; use `stage:generate`"),
        ([GRADERS], "no stage is named `reward_model`; add a stage that produces a reward model"),
        ([stages(SFT, GENERATE)], "stages.0.data: `sft` needs `stage:generate`, but `generate` runs after it"),
        ([stages(RL, "kind='sft', data='stage:rl'")], "needs rows, but `rl` produces a policy"),
        ([stages(RL, "kind='export'", "kind='export', source='stage:export'")], "`export` produces nothing for later stages; use `stage:rl`"),
        ([stages(GENERATE, "kind='sft', data='stage:generate/best'")], "may end in /replies, /pairs, /tasks"),
        ([stages(GENERATE, "kind='sft', data='stage:'")], 'must look like "stage:NAME"'),
        ([stages(GENERATE, REWARD_MODEL, RL), GRADERS], "or give `generate` its own value in [stages.environment]"),
        ([stages(GENERATE, RL), "environment.train='stage:generate'", "environment.eval='train.jsonl'"], "that is its own output"),
        ([stages(GENERATE, RL), "environment.eval='stage:generate'"], "environment.eval: the rows to evaluate on must exist before"),
        ([stages(GENERATE, RL), "evaluation.sets=[{name='own', data='stage:generate'}]"], "evaluation.sets.0.data: the rows to evaluate on"),
        ([stages(f"{GENERATE}, environment.kind='arithmetic'", f"{RL}, environment.train='stage:generate'")], "environment.eval: is required, since `generate`"),
        ([stages(GENERATE, f"{REWARD_MODEL}, evaluation.gate.min_reward=1")], "`reward_model` leaves the policy as it is"),
        ([stages(RL, "kind='export', source='org/name'")], "stages.1.source: must name an earlier stage"),
        ([stages(OWN_GRADERS, f"{SFT}, evaluation.every=1", REWARD_MODEL), GRADERS], "is not evaluated while `sft` trains"),
    ],
)  # fmt: skip
def test_a_wrong_reference_is_explained_once(config, overrides, expected, monkeypatch):
    monkeypatch.chdir(config.parent)
    (problem,) = problems(config, *overrides)
    assert expected in problem


def test_the_policy_passes_over_the_stages_that_produce_something_else(config):
    assert problems(config, PIPELINE) == []
    jobs = [
        (j["name"], j["weights"], j["inputs"], j["output"]) for j in plan(config, PIPELINE)["jobs"]
    ]
    assert jobs[1:] == [
        ("generate", None, [], "stages/generate"),
        ("evaluate-before", None, [], ""),
        ("sft", None, ["generate"], "stages/sft"),
        ("evaluate-after-sft", "sft", [], ""),
        ("reward_model", "sft", ["generate"], "stages/reward_model"),
        ("rl-before", "sft", ["reward_model"], ""),
        ("rl", "sft", ["reward_model"], "model"),
        ("evaluate-after", "rl", [], ""),
        ("rl-after", "rl", ["reward_model"], ""),
        ("export", "rl", [], "exports/export"),
    ]


def planned(config, *overrides):
    return plan_or_raise(validate_config(config, overrides, "plan"))


def test_evaluations_wait_for_their_grader_and_share_a_batch_job_with_it(config):
    waiting = stages(OWN_GRADERS, SFT, REWARD_MODEL, RL), GRADERS
    slurm = "compute={executor='slurm', gpu_count=0}"
    batch_jobs = plan_batch_jobs(*planned(config, *waiting, slurm))
    assert [[(job.name, job.weights) for job in each.jobs] for each in batch_jobs] == [
        [("generate", None)],
        [("sft", None)],
        [("reward_model", "sft"), ("evaluate-before", None), ("evaluate-after-sft", "sft")],
        [("rl", "sft"), ("evaluate-after", "rl")],
    ]


@pytest.mark.parametrize(
    ("lora", "is_kept"), [("{rank=4}", True), ("false", True), ("{rank=8}", False)]
)
def test_an_adapter_is_merged_only_if_a_reward_model_cannot_start_from_it(config, lora, is_kept):
    _, own = planned(config, PIPELINE, "model.lora.rank=4", f"stages.2.model.lora={lora}")
    kept = {job.name: job.saves_adapter for job in own.training_jobs}
    assert kept == {"sft": is_kept, "reward_model": False, "rl": is_kept}


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        ("stages.3.training.learning_rate=1e-3", {"generate", "sft", "reward_model"}),
        ("stages.2.training.learning_rate=1e-3", {"generate", "sft"}),
        ("training.learning_rate=1e-3", {"generate"}),
        ("stages.0.samples=3", set()),
        ("rollout.temperature=0.5", set()),
        ("seed=1", set()),
    ],
)
def test_trials_share_a_stage_only_if_all_that_it_uses_is_the_same(config, change, shared):
    one, other = (job_keys(*planned(config, PIPELINE, *own)) for own in ([], [change]))
    names = ("generate", "sft", "reward_model", "rl")
    assert {name for name in names if one[name] == other[name]} == shared


@pytest.mark.parametrize(("stage", "is_refused"), [(1, True), (2, False)])
def test_a_sweep_does_not_rank_by_reward_models_that_differ(config, stage, is_refused):
    sweep = f"sweep={{seeds=[0, 1], grid={{'stages.{stage}.training.learning_rate'=[1e-4, 1e-3]}}}}"
    found = problems(config, stages(OWN_GRADERS, REWARD_MODEL, RL), GRADERS, sweep)
    assert ["under other graders" in each for each in found] == [True] * is_refused


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        ("environment.view='words'", set()),
        ("rollout.tool_timeout_s=5", {"sft"}),
        ("rollout.group_size=4", {"evaluate-before", "sft", "evaluate-after"}),
    ],
)
def test_demonstrations_and_evaluations_are_not_shared_across_what_changes_them(
    config, change, shared
):
    game = "environment={kind='sokoban'}", stages("kind='sft', demonstrations=8")
    one, other = (job_keys(*planned(config, *game, *own)) for own in ([], [change]))
    assert {name for name in one if one[name] == other[name]} == shared
