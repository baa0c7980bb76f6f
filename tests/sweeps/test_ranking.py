"""Which setting wins, on sweep folders that no model made, and which sweeps can't be ranked."""

import json

import pytest

from orchestrator.config.sweep import Objective
from orchestrator.reporting.history import objective_curve
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.sweeps.preparation import prepare_sweep
from tests.configs import model_folder, write
from tests.project import rlrun, write_lines
from tests.reporting.synthetic import FAILS, OUTAGE, graded_run

NONE, ALL = [0] * 100, [1] * 100


def swept(tmp_path, trials, objective=None, options=None):
    """`trials` has the graders' scores in each evaluation of each trial."""
    folder = SweepFolder.claim("sweep", tmp_path / "sweep")
    for name, scores in trials.items():
        own = (options or {}).get(name, {})
        graded_run(folder.trial(name).path, *({"sums": each} for each in scores), **own)
    listed = [
        {"name": n, "setting": n, "overrides": {}, "stopped_at": None, "refusal": None}
        for n in trials
    ]
    folder.update(
        name="sweep", status="succeeded", objective=objective or {}, trials=listed, proposals=[]
    )
    folder.lock.release()
    result = rlrun("report", folder.path)
    assert result.exit_code == 0, result.output
    return json.loads(folder.summary.read_text()), result.stdout, folder


@pytest.mark.parametrize(("objective", "best"), [({}, "high"), ({"direction": "minimize"}, "low")])
def test_the_direction_decides_who_wins(tmp_path, objective, best):
    summary, said, _ = swept(
        tmp_path, {"low": [{"math": NONE}], "high": [{"math": ALL}]}, objective
    )
    assert summary["best"]["name"] == best
    assert "Every other ranked setting is worse" in said


def test_a_few_unscored_tasks_win_nothing(tmp_path):
    trials = {
        "lucky": [{"math": [OUTAGE] * 4 + [0] + ALL[5:]}],
        "honest": [{"math": [0] * 3 + ALL[3:]}],
    }
    summary, said, folder = swept(tmp_path, trials)
    assert [row["name"] for row in summary["ranking"]] == ["honest", "lucky"]
    assert "Note, for lucky: 4 rollouts unscored" in said
    assert objective_curve(folder.trial("lucky"), Objective()) == {0: 0.95}


def test_a_setting_with_many_unscored_tasks_ranks_after_the_others(tmp_path):
    trials = {"patchy": [{"math": [OUTAGE] * 10 + ALL[10:]}], "whole": [{"math": NONE}]}
    summary, said, _ = swept(tmp_path, trials)
    assert summary["best"]["name"] == "whole"
    assert "patchy scored better, but ranks lower" in said
    assert "10% of its rollouts got no reward" in said


def test_failing_on_every_task_wins_nothing_where_rewards_are_negative(tmp_path):
    trials = {"fails": [{"error": [FAILS] * 99 + [-0.1]}], "tries": [{"error": [-1, -2] * 50}]}
    assert swept(tmp_path, trials)[0]["best"]["name"] == "tries"


START = {"format": NONE, "correct": ALL}
GAMED = {"gamed": [START, {"format": ALL, "correct": NONE}], "idle": [START, START]}
WEIGHTED = {name: {"weights": {"format": 1, "correct": 0.5}} for name in GAMED}


def test_a_winner_that_ruined_a_graders_score_is_called_mixed(tmp_path):
    summary, said, folder = swept(tmp_path, GAMED, options=WEIGHTED)
    assert (summary["best"]["name"], summary["verdict"]) == ("gamed", "mixed")
    assert [trial["verdict"] for trial in summary["trials"]] == ["mixed", "unclear"]
    assert "its verdict is mixed: sums improved, but the grader correct on sums got worse" in said
    assert "The best is worse than idle for the grader correct on sums" in said
    assert "Every other" not in said
    assert '<h2 class="good"' not in folder.page.read_text()


def test_the_objective_may_be_a_graders_score(tmp_path):
    summary, *_ = swept(tmp_path, GAMED, {"metric": "correct"}, WEIGHTED)
    assert (summary["best"]["name"], summary["best"]["mean"]) == ("idle", 1)


def test_an_unknown_part_of_a_reward_is_explained_once_the_trials_have_run(tmp_path):
    assert "did you mean `correct`" in swept(tmp_path, GAMED, {"metric": "corect"})[1]


def test_an_older_sweep_over_the_number_of_tasks_is_ranked_on_those_that_all_have(tmp_path):
    trials = {"long": [{"math": NONE[:20] + ALL}], "short": [{"math": [0, 1] * 10}]}
    summary, *_ = swept(tmp_path, trials)
    assert [(row["name"], row["mean"], row["tasks"]) for row in summary["ranking"]] == [
        ("short", 0.5, 20),
        ("long", 0, 20),
    ]


def test_an_older_sweep_over_graders_has_no_winner(tmp_path):
    options = {"heavy": {"weights": {"math": 5}}}
    summary, said, folder = swept(
        tmp_path, {"light": [{"math": ALL}], "heavy": [{"math": ALL}]}, options=options
    )
    assert (summary["best"], [row["rank"] for row in summary["ranking"]]) == (None, [None, None])
    assert "not measured alike" in said
    assert not folder.best.exists()


CONFIG = """
[model]
base = "./model"
[environment]
kind = "dataset"
train = "a.jsonl"
graders = [{ kind = "exact", name = "correct" }, { kind = "length", name = "long", min = 9, weight = -0.1 }]
[evaluation]
instances = 8
sets = [{ name = "fixed", data = "c.jsonl", instances = 8, graders = [{ kind = "exact" }] }]
"""


@pytest.fixture
def sweep_file(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    for name in "abc":
        write_lines(
            tmp_path / f"{name}.jsonl", [{"prompt": f"{name}{n}", "answer": "x"} for n in range(99)]
        )
    return lambda table: write(tmp_path / "c.toml", CONFIG, f"[sweep]\n{table}")


@pytest.mark.parametrize(
    ("key", "values", "how"),
    [
        ("evaluation.instances", "[8, 16]", "on other tasks"),
        ("evaluation.skip", "[0, 4]", "on other tasks"),
        ("environment.held_out", "[4, 8]", "on other tasks"),
        ("environment.train", '["a.jsonl", "b.jsonl"]', "on other tasks"),
        ("environment.graders.1.weight", "[-0.1, -0.5]", "under other graders"),
        ("environment.graders.0.ignore_case", "[true, false]", "under other graders"),
    ],
)
def test_a_sweep_that_changes_what_is_measured_is_refused_unless_it_ranks_by_another_set(
    sweep_file, key, values, how
):
    file = sweep_file(f'grid."training.steps" = [1, 2]\ngrid."{key}" = {values}')
    for command in (["validate"], ["sweep", "--run-dir", file.parent / "sweep"]):
        result = rlrun(*command, file)
        assert result.exit_code == 2
        assert f'"{key}": causes the trials to be measured {how}' in result.output
    assert not (file.parent / "sweep").exists()
    fixed = ["sweep.objective.set=fixed", "evaluation.sets.0.skip=0"]
    assert prepare_sweep(file, fixed, "plan").count == 4


@pytest.mark.parametrize(
    "table",
    [
        'grid."environment.graders.1.weight" = [-0.1, -0.5]\nobjective.metric = "correct"',
        'grid."environment.graders.1.weight" = [-0.1, -0.5]\nobjective.metric = "mean_tokens"',
        'grid."environment.system" = ["Be brief.", "Think."]',
        'grid."environment.held_out" = [8, 16]',
    ],
)
def test_a_sweep_that_measures_its_trials_alike_is_accepted(sweep_file, table):
    assert prepare_sweep(sweep_file(table), [], "plan").count == 2


def test_an_objective_names_a_grader_and_minimises_a_penalty(sweep_file):
    file = sweep_file("seeds = [0, 1]")
    signs = [
        prepare_sweep(file, [f"sweep.objective.metric={name}"], "plan").objective.sign
        for name in ("correct", "long")
    ]
    assert signs == [1, -1]
    for name, meant in (("corect", "correct"), ("mean_rewrd", "mean_reward")):
        result = rlrun("validate", file, "--set", f"sweep.objective.metric={name}")
        assert (result.exit_code, f"did you mean `{meant}`" in result.output) == (2, True)
