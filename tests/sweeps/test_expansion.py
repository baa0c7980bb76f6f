"""How `[sweep]` expands into trials, and the errors in it."""

import json

import pytest

from orchestrator.sweeps.preparation import prepare_sweep
from tests.configs import faults, flags
from tests.project import rlrun, write_lines

RATES = '[sweep.grid]\n"training.learning_rate" = [1e-5, 2e-5]\n'


def dry_run(path, *overrides):
    result = rlrun("sweep", path, "--dry-run", "--json", *flags(overrides))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_grids_zips_exclusions_and_seeds_combine(sweep_config):
    path = sweep_config("""
        [sweep]
        seeds = [0, 1]
        exclude = [{ "algorithm.name" = "gspo", "rollout.group_size" = 4 }, { algorithm.name = "gspo", seed = 1 }]
        [sweep.grid]
        algorithm.name = ["grpo", "gspo"]
        [sweep.zip]
        "rollout.group_size" = [4, 8]
        "rollout.prompts_per_step" = [8, 4]
    """)
    listed = dry_run(path)
    assert [tuple(trial["overrides"].values()) for trial in listed["trials"]] == [
        ("grpo", 4, 8, 0),
        ("grpo", 4, 8, 1),
        ("grpo", 8, 4, 0),
        ("grpo", 8, 4, 1),
        ("gspo", 8, 4, 0),
    ]
    assert (
        listed["trials"][0]["name"] == "algorithm.name=grpo,group_size=4,prompts_per_step=8,seed=0"
    )
    budget = listed["budget"]
    assert (budget["training_rollouts"], budget["optimizer_steps"], budget["shared_jobs"]) == (
        5 * 640,
        160,
        4,
    )
    assert json.loads(rlrun("plan", path, "--json").stdout) == listed
    assert "use `rlrun sweep`" in rlrun("launch", path).stderr


def test_keys_reach_into_stages_and_lists_and_paths_are_the_files(
    sweep_config, tmp_path, monkeypatch
):
    row = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    write_lines(tmp_path / "a.jsonl", [row])
    path = sweep_config("""
        graders = [{ kind = "math" }]
        [[stages]]
        kind = "sft"
        [sweep.grid]
        "stages.0.data" = ["a.jsonl"]
        "stages[0].training.steps" = [3]
        "environment.graders.0.weight" = [0.5]
        "model.lora" = [false, { rank = 2 }]
    """)
    monkeypatch.chdir("/")
    stages = [c.resolved_stages[0] for c, _ in prepare_sweep(path, (), "plan").planned.values()]
    full, adapted = (stage.settings for stage in stages)
    assert (stages[0].spec.data, full.training.steps) == (str(tmp_path / "a.jsonl"), 3)
    assert (full.model.lora, adapted.model.lora.rank, full.environment[0].graders[0].weight) == (
        None,
        2,
        0.5,
    )


def test_any_values_give_safe_and_distinct_names(sweep_config):
    values = [
        "../../x",
        "A",
        "a",
        "a b",
        "a-b",
        "=1\n",
        "é",
        "ü",
        "x" * 300,
        "x" * 301,
        "8",
        8,
        "true",
        True,
        "",
    ]
    trials = dry_run(sweep_config(f'[sweep.grid]\n"tags.t" = {json.dumps(values)}'))["trials"]
    assert [trial["overrides"]["tags.t"] for trial in trials] == values
    names = {trial["name"].casefold() for trial in trials}
    assert len(names) == len(values)
    assert all(name.isascii() and len(name) < 200 and not set(name) & set("/ \n") for name in names)


def test_a_swept_variable_renders_the_template_anew(sweep_config):
    text = """
        {% if rank | default(0) %}
        [model.lora]
        rank = {{ rank }}
        {% endif %}
        [sweep.grid]
        "var.rank" = [0, 4]
    """
    planned = prepare_sweep(sweep_config(text, "c.toml.j2"), (), "plan").planned.values()
    assert [c.model.lora and c.model.lora.rank for c, _ in planned] == [None, 4]
    found = faults(sweep_config(text.replace('"var.rank"', '"var.rnak"'), "c.toml.j2"))
    assert [(f["line"], "did you mean `rank`" in f["message"]) for f in found] == [(10, True)]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (
            f'{RATES}"rollout.group_size" = [\n8,\n1,\n]',
            9,
            "(in trial learning_rate=1e-05,group_size=1 and 1 more)",
        ),
        (f'{RATES}"training.stpes" = [1]', 7, "did you mean `steps`"),
        (f"[rollout]\ngroup_size = 1\n{RATES}", 6, "8 is usual"),
        (f'{RATES}"training.updates_per_step" = [1, 5]', 7, "does not divide"),
        (f'{RATES}"training.steps" = 3', 7, "should be a list"),
        (f'{RATES}"training.steps" = []', 7, "should be a list"),
        (f'{RATES}"training.steps" = [1, 1.0]', 7, "repeats a value"),
        (f'{RATES}"training" = [{{ steps = 1 }}]', 7, "would replace"),
        (
            f'{RATES}[[stages]]\nkind = "rl"\ntraining.learning_rate = 1.0',
            6,
            "`stages.0.training.learning_rate`",
        ),
        (f'{RATES}"sweep.seeds" = [[1]]', 7, "cannot be swept"),
        ("[sweep]\nseeds = [1, 1]", 6, "repeats a value"),
        ("[sweep]\nseed = [1]", 6, "did you mean `seeds`"),
        ("[sweep]", 5, "varies nothing"),
        ('[sweep.zip]\n"a.b" = [1, 2]\n"a.c" = [1]', 7, "equally many"),
        (f'{RATES}[[sweep.exclude]]\n"training.learning_rat" = 1e-5', 8, "did you mean"),
        (f'{RATES}[[sweep.exclude]]\n"training.learning_rate" = 3', 8, "leave nothing out"),
        ("[sweep]\nseeds = [1]\nexclude = [{ seed = 1 }]", 7, "excludes every trial"),
        (f'{RATES}[sweep.objective]\nset = "arithmetc"', 8, "did you mean `arithmetic`"),
        (f'{RATES}[sweep.objective]\nmetric = "validation_loss"', 8, "needs a stage"),
        (f"{RATES}[sweep.early_stopping]", 7, "evaluation.every"),
        ('[sweep.search.ranges]\n"rollout.top_p" = { low = 0.5, high = 1.5 }', 6, "top_p=1.5"),
        (
            '[sweep.search.ranges]\n"rollout.top_p" = { low = 0, high = 1, log = true }',
            6,
            "above 0",
        ),
        (
            '[sweep.search.ranges]\n"rollout.top_p" = { low = 0.5, hihg = 1 }',
            6,
            "did you mean `high`",
        ),
        (
            f'{RATES}[sweep.search.ranges]\n"training.steps" = [1, 2]',
            6,
            "cannot be combined with a search",
        ),
        (
            "[sweep.grid]\n" + "".join(f'"tags.t{n}" = {list(range(10))}\n' for n in range(20)),
            5,
            "the limit is 10,000",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_shown_once_at_its_line_and_nothing_starts(
    sweep_config, tmp_path, text, line, message
):
    found = faults(sweep_config(text))
    assert [fault["line"] for fault in found] == [line]
    assert message in found[0]["message"]
    assert rlrun("sweep", sweep_config(text), "--run-dir", tmp_path / "out").exit_code == 2
    assert not (tmp_path / "out").exists()


def test_setting_a_swept_key_or_sweeping_a_plain_config_is_refused(sweep_config):
    assert "is swept" in faults(sweep_config(RATES), "training.learning_rate=1")[0]["message"]
    assert "rlrun launch" in rlrun("sweep", sweep_config("")).stderr


@pytest.mark.extras
def test_a_range_with_whole_ends_gives_fractions_if_its_key_takes_them(sweep_config):
    ranges = '"algorithm.kl_coef" = { low = 0, high = 1 }\n"training.steps" = { low = 1, high = 9 }'
    for trial in dry_run(sweep_config(f"[sweep.search.ranges]\n{ranges}"))["trials"]:
        assert 0 < trial["overrides"]["algorithm.kl_coef"] < 1
        assert isinstance(trial["overrides"]["training.steps"], int)
