"""From `[sweep]` to trials, and its faults."""

import json
import math

import pytest

from orchestrator.config.sweep import EarlyStopping, Search
from orchestrator.planning.sweep_trials import SweepAxis
from orchestrator.sweeps import slots
from orchestrator.sweeps.early_stopping import losing_step
from orchestrator.sweeps.preparation import prepare_sweep
from orchestrator.sweeps.search import propose
from tests.configs import MINIMAL, faults, flags, model_folder, write
from tests.project import rlrun, write_lines

RATES = '[sweep.grid]\n"training.learning_rate" = [1e-5, 2e-5]\n'


@pytest.fixture
def config(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    return lambda text, name="c.toml": write(tmp_path / name, MINIMAL.replace("org/model", "./model"), text)  # fmt: skip


def dry_run(path, *overrides):
    result = rlrun("sweep", path, "--dry-run", "--json", *flags(overrides))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_grids_zips_exclusions_and_seeds_combine(config):
    path = config("""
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
        ("grpo", 4, 8, 0), ("grpo", 4, 8, 1), ("grpo", 8, 4, 0), ("grpo", 8, 4, 1), ("gspo", 8, 4, 0),
    ]  # fmt: skip
    assert (
        listed["trials"][0]["name"] == "algorithm.name=grpo,group_size=4,prompts_per_step=8,seed=0"
    )
    budget = listed["budget"]
    assert (budget["training_rollouts"], budget["optimizer_steps"], budget["shared_jobs"]) == (5 * 640, 160, 4)  # fmt: skip
    assert json.loads(rlrun("plan", path, "--json").stdout) == listed
    assert "use `rlrun sweep`" in rlrun("launch", path).stderr


def test_keys_reach_into_stages_and_lists_and_paths_are_the_files(config, tmp_path, monkeypatch):
    row = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    write_lines(tmp_path / "a.jsonl", [row])
    path = config("""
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
    full, adapted = (
        c.staged[0].config for c, _ in prepare_sweep(path, (), "plan").planned.values()
    )
    assert (full.stages[0].data, full.training.steps) == (str(tmp_path / "a.jsonl"), 3)
    assert (full.model.lora, adapted.model.lora.rank, full.environment[0].graders[0].weight) == (None, 2, 0.5)  # fmt: skip


def test_any_values_give_safe_and_distinct_names(config):
    values = ["../../x", "A", "a", "a b", "a-b", "=1\n", "é", "ü", "x" * 300, "x" * 301, "8", 8, "true", True, ""]  # fmt: skip
    trials = dry_run(config(f'[sweep.grid]\n"tags.t" = {json.dumps(values)}'))["trials"]
    assert [trial["overrides"]["tags.t"] for trial in trials] == values
    names = {trial["name"].casefold() for trial in trials}
    assert len(names) == len(values)
    assert all(name.isascii() and len(name) < 200 and not set(name) & set("/ \n") for name in names)


def test_a_swept_variable_renders_the_template_anew(config):
    text = """
        {% if rank | default(0) %}
        [model.lora]
        rank = {{ rank }}
        {% endif %}
        [sweep.grid]
        "var.rank" = [0, 4]
    """
    planned = prepare_sweep(config(text, "c.toml.j2"), (), "plan").planned.values()
    assert [c.model.lora and c.model.lora.rank for c, _ in planned] == [None, 4]
    found = faults(config(text.replace('"var.rank"', '"var.rnak"'), "c.toml.j2"))
    assert [(f["line"], "did you mean `rank`" in f["message"]) for f in found] == [(10, True)]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (f'{RATES}"rollout.group_size" = [\n8,\n1,\n]', 9, "(in trial learning_rate=1e-05,group_size=1 and 1 more)"),
        (f'{RATES}"training.stpes" = [1]', 7, "did you mean `steps`"),
        (f"[rollout]\ngroup_size = 1\n{RATES}", 6, "8 is usual"),
        (f'{RATES}"training.updates_per_step" = [1, 5]', 7, "does not divide"),
        (f'{RATES}"training.steps" = 3', 7, "should be a list"),
        (f'{RATES}"training.steps" = []', 7, "should be a list"),
        (f'{RATES}"training.steps" = [1, 1.0]', 7, "repeats a value"),
        (f'{RATES}"training" = [{{ steps = 1 }}]', 7, "would replace"),
        (f'{RATES}[[stages]]\nkind = "rl"\ntraining.learning_rate = 1.0', 6, "`stages.0.training.learning_rate`"),
        (f'{RATES}"sweep.seeds" = [[1]]', 7, "can be swept"),
        ("[sweep]\nseeds = [1, 1]", 6, "repeats a value"),
        ("[sweep]\nseed = [1]", 6, "did you mean `seeds`"),
        ("[sweep]", 5, "varies nothing"),
        ('[sweep.zip]\n"a.b" = [1, 2]\n"a.c" = [1]', 7, "equally many"),
        (f'{RATES}[[sweep.exclude]]\n"training.learning_rat" = 1e-5', 8, "did you mean"),
        (f'{RATES}[[sweep.exclude]]\n"training.learning_rate" = 3', 8, "leave nothing out"),
        ("[sweep]\nseeds = [1]\nexclude = [{ seed = 1 }]", 7, "leaves no trial"),
        (f'{RATES}[sweep.objective]\nset = "arithmetc"', 8, "did you mean `arithmetic`"),
        (f'{RATES}[sweep.objective]\nmetric = "validation_loss"', 8, "needs a stage"),
        (f"{RATES}[sweep.early_stopping]", 7, "evaluation.every"),
        ('[sweep.search.ranges]\n"rollout.top_p" = { low = 0.5, high = 1.5 }', 6, "top_p=1.5"),
        ('[sweep.search.ranges]\n"rollout.top_p" = { low = 0, high = 1, log = true }', 6, "above 0"),
        ('[sweep.search.ranges]\n"rollout.top_p" = { low = 0.5, hihg = 1 }', 6, "did you mean `high`"),
        (f'{RATES}[sweep.search.ranges]\n"training.steps" = [1, 2]', 6, "can't go with a search"),
        ("[sweep.grid]\n" + "".join(f'"tags.t{n}" = {list(range(10))}\n' for n in range(20)), 5, "the limit is 10,000"),
    ],
    ids=lambda value: str(value)[-30:],
)  # fmt: skip
def test_a_fault_is_shown_once_at_its_line_and_nothing_starts(
    config, tmp_path, text, line, message
):
    found = faults(config(text))
    assert [fault["line"] for fault in found] == [line]
    assert message in found[0]["message"]
    assert rlrun("sweep", config(text), "--run-dir", tmp_path / "out").exit_code == 2
    assert not (tmp_path / "out").exists()


def test_setting_a_swept_key_or_sweeping_a_plain_config_is_refused(config):
    assert "is swept" in faults(config(RATES), "training.learning_rate=1")[0]["message"]
    assert "rlrun launch" in rlrun("sweep", config("")).stderr


@pytest.mark.extras
def test_proposals_are_seeded_within_their_ranges_and_tpe_learns():
    ranges = [
        SweepAxis("rate", {"low": 1e-6, "high": 1e-2, "log": True}, ()),
        SweepAxis("steps", {"low": 1, "high": 9}, ()),
        SweepAxis("lora", [False, {"rank": 2}], ()),
    ]

    def distances(method):
        merits = []
        for number in range(40):
            setting = propose(Search(method=method), ranges, number, merits)
            assert 1e-6 <= setting["rate"] <= 1e-2
            assert setting["steps"] in range(1, 10)
            assert setting["lora"] in ranges[2].values
            merits.append((setting, -abs(math.log10(setting["rate"]) + 5)))
        return [-merit for _, merit in merits]

    learned = distances("tpe")
    assert learned == distances("tpe")
    assert sum(learned[20:]) < sum(distances("random")[20:]) / 2


def test_a_trial_is_losing_when_it_is_behind_the_median_of_enough_others():
    rule, others = (
        EarlyStopping(min_trials=2, after_steps=2),
        [{0: 9, 1: 9, 2: 5}, {0: 9, 1: 9, 2: 7}],
    )
    assert losing_step({0: 0, 1: 0}, others, rule) is None
    assert losing_step({2: 5.9, 3: 9}, others, rule) == 2
    assert losing_step({2: 6}, others, rule) is None
    assert losing_step({2: 0}, others[:1], rule) is None


@pytest.mark.parametrize(
    ("gpus", "memory", "parallel", "expected"),
    [
        ([], 10**12, None, [(2, None)] * 3),
        ([], 2 * 10**9, None, [(4, None)] * 2),
        ([], 10**12, 1, [(8, None)]),
        (["5", "7"], 10**12, 3, [(4, "5"), (4, "7")]),
    ],
)
def test_trials_share_the_machine(config, monkeypatch, gpus, memory, parallel, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in (("cores", 8), ("gpu_ids", gpus), ("memory_bytes", memory)):
        monkeypatch.setattr(slots, name, lambda value=value: value)
    planned = list(prepare_sweep(config(RATES), (), "plan").planned.values())
    found = slots.trial_slots(planned, 3, parallel)
    assert found == expected
    assert found[-1].environment["OMP_NUM_THREADS"] == str(expected[-1][0])
    assert not gpus or found[-1].environment["CUDA_VISIBLE_DEVICES"] == "7"


@pytest.mark.extras
def test_a_range_with_whole_ends_gives_fractions_if_its_key_takes_them(config):
    ranges = '"algorithm.kl_coef" = { low = 0, high = 1 }\n"training.steps" = { low = 1, high = 9 }'
    for trial in dry_run(config(f"[sweep.search.ranges]\n{ranges}"))["trials"]:
        assert 0 < trial["overrides"]["algorithm.kl_coef"] < 1
        assert isinstance(trial["overrides"]["training.steps"], int)
