"""What a stage overrides, and where its faults are shown."""

import pytest

from orchestrator.config.run import to_toml
from orchestrator.validation.runner import load_config
from tests.configs import MINIMAL, faults, model_folder, plan, settings, write
from tests.project import rlrun, write_lines

ROWS = [{"prompt": str(n), "answer": "1"} for n in range(40)]
DEMOS = [
    {"messages": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "a"}]}
    for n in range(100)
]


@pytest.fixture
def config(tmp_path):
    write_lines(tmp_path / "demos.jsonl", DEMOS)
    write_lines(tmp_path / "rows.jsonl", ROWS)
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)

    def make(*stages, run=""):
        tables = "".join(f"[[stages]]\n{stage}\n" for stage in stages)
        return write(
            tmp_path / "c.toml",
            MINIMAL.replace("org/model", "./model"),
            run,
            "\n" * bool(run),
            tables,
        )

    return make


def test_a_stage_inherits_what_it_does_not_override_and_the_resolved_file_repeats_it(config):
    path = config(
        'kind = "sft"\ndata = "demos.jsonl"\ntraining = { steps = 20 }\nmodel = { lora = false }',
        'kind = "rl"\nalgorithm = { name = "gspo" }\nrollout = { max_new_tokens = 9 }\nmodel.lora.rank = 2',
        'kind = "rl"\nalgorithm = { loss = "cispo" }\nenvironment = { max_operand = 9 }',
        'kind = "rl"\nenvironment = { kind = "dataset", train = "rows.jsonl", graders = [{ kind = "exact" }] }\nevaluation.instances = 3',
        run="[model.lora]\nrank = 8\n[algorithm]\nkl_coef = 0.1\n[evaluation]\ninstances = 5\ngate.min_reward = 0.5\n",
    )
    loaded = load_config(path, ["training.learning_rate=0.5"])
    assert [each.name for each in loaded.resolved_stages] == ["sft", "rl", "rl-2", "rl-3"]
    sft, gspo, cispo, other = (each.settings for each in loaded.resolved_stages)
    assert (sft.model.lora, sft.training.learning_rate, sft.evaluation.gate) == (None, 0.5, None)
    assert (gspo.algorithm.ratio, gspo.algorithm.kl_coef, gspo.training.updates_per_step) == (
        "sequence_mean",
        0.1,
        4,
    )
    assert (gspo.evaluation.max_new_tokens, gspo.model.lora.alpha) == (9, 4)
    assert (cispo.algorithm.clip_low, cispo.environment[0].max_operand) == (None, 9)
    assert (other.environment[0].held_out, other.evaluation.instances) == (5, 3)

    path.write_text(to_toml(loaded))
    assert settings(load_config(path)) == settings(loaded)
    assert to_toml(load_config(path)) == path.read_text()
    longer = load_config(path, ["training.steps=30"])
    assert [each.settings.training.steps for each in longer.resolved_stages] == [20, 30, 30, 30]


@pytest.mark.parametrize(
    ("stage", "line", "key", "message"),
    [
        (
            'kind = "rl"\ntraining = { step = 3 }',
            9,
            "stages.1.training.step",
            "did you mean `steps`",
        ),
        ('kind = "rl"\ntraining.steps = 0', 9, "stages.1.training.steps", "greater than 0"),
        ('kind = "rl"\ntraining = 3', 9, "stages.1.training", "should be a table"),
        ('kind = "rl"\nsteps = 3', 9, "stages.1.steps", "training.steps"),
        (
            'kind = "rl"\ntraining.updates_per_step = 5',
            9,
            "stages.1.training.updates_per_step",
            "does not divide",
        ),
        ('kind = "rl"\nenvironment.max_operand = 1', 9, "stages.1.environment.max_operand", "5"),
        (
            'kind = "rl"\nenvironment.prompt = "{{ nope }}"',
            9,
            "stages.1.environment.prompt",
            "nope",
        ),
        (
            'kind = "rl"\n[stages.environment]\nkind = "dataset"\ntrain = "no.jsonl"\ngraders = [{ kind = "exact" }]',
            11,
            "stages.1.environment.train",
            "no.jsonl",
        ),
        (
            'kind = "rl"\nrollout.max_new_tokens = 99999',
            9,
            "stages.1.rollout.max_new_tokens",
            "no room",
        ),
        (
            'kind = "rl"\nmodel.base = "other/model"',
            9,
            "stages.1.model.base",
            "weights of the previous stage",
        ),
        ('kind = "rl"\nname = "rl"', 9, "stages.1.name", "two stages"),
        ('kind = "rl"\nname = "evaluate-after"', 9, "stages.1.name", "rlrun's own jobs"),
        ('kind = "rl"\nname = "evaluate"', 9, "stages.1.name", "rlrun's own jobs"),
        ('kind = "rl"\ncompute.max_restarts = 9', 9, "stages.1.compute.max_restarts", "whole run"),
        ('kind = "exprot"', 8, "stages.1.kind", "did you mean `export`"),
        ('kind = "export"\ntraining.steps = 3', 9, "stages.1.training", "no effect"),
        ('kind = "sft"', 7, "stages.1.data", "--set stages.1.data=FILE"),
        (
            'kind = "sft"\ndata = "demos.jsonl"\nepochs = 1\ntraining.steps = 3',
            11,
            "stages.1.training.steps",
            "when `epochs` is set",
        ),
    ],
)
def test_a_stages_error_is_shown_once_at_its_line(config, stage, line, key, message):
    found = faults(config('kind = "rl"', stage))
    assert [(f["line"], f["key"]) for f in found if f["severity"] != "note"] == [(line, key)]
    assert message in found[0]["message"]


@pytest.mark.parametrize("fault", ["steps = 0", "stepz = 1", "updates_per_step = 5"])
def test_an_error_that_stages_inherit_is_shown_once(config, fault):
    stage = 'kind = "rl"\ntraining.learning_rate = 1.0'
    assert [f["line"] for f in faults(config(stage, stage, run=f"[training]\n{fault}\n"))] == [6]


def test_a_value_that_every_stage_overrides_is_no_error(config):
    stage = 'kind = "rl"\nrollout.group_size = 5'
    assert not faults(config(stage, run="[training]\nupdates_per_step = 5\n"))


def test_stages_without_tasks_are_told_so(config):
    path = config('kind = "rl"', 'kind = "evaluate"')
    assert [f["line"] for f in faults(path, "environment=")] == [6, 8]


def test_jobs_hand_weights_on_and_only_like_is_compared_with_like(config):
    path = config(
        'kind = "sft"\ndata = "demos.jsonl"\nepochs = 2\nvalidation_rows = 5',
        'kind = "rl"\nname = "hard"\nenvironment.max_operand = 99',
        'kind = "rl"\ntraining.steps = 3',
        'kind = "evaluate"',
        'kind = "export"',
    )
    planned = plan(path)
    assert [(job["name"], job["weights"], *job["sets"].values()) for job in planned["jobs"]] == [
        ("preflight", None),
        ("evaluate-before", None, "arithmetic"),
        ("sft", None, "arithmetic"),
        ("evaluate-after-sft", "sft", "arithmetic"),
        ("hard-before", "sft", "arithmetic@hard"),
        ("hard", "sft", "arithmetic@hard"),
        ("evaluate-after-hard", "hard", "arithmetic"),
        ("hard-after", "hard", "arithmetic@hard"),
        ("rl-2", "hard", "arithmetic"),
        ("evaluate", "rl-2", "arithmetic"),
        ("export", "rl-2"),
    ]
    assert (planned["optimizer_steps"], planned["evaluations"]) == (2 * 12 + 20 + 3, 6)


def test_validating_on_the_training_rows_is_warned_of(config):
    path = config('kind = "sft"\ndata = "demos.jsonl"\nvalidation_data = "demos.jsonl"')
    assert "validation_data: is the same as `data`" in rlrun("validate", path).stdout


ENDPOINT = "{engine='openai', url='http://localhost:8000/v1'}"
SEEDED = "kind='python', factory='json:JSONDecoder'"


@pytest.mark.parametrize(
    ("overrides", "refusal"),
    [
        ([f"stages.1.topology={ENDPOINT}"], "stages.1.topology.engine: must be `openai` in every"),
        ([f"environment={{{SEEDED}, held_out=4}}", "evaluation.skip=4"], "leaves none of the 4"),
        (
            ["environment={kind='sokoban', held_out=4}", "evaluation.skip=4"],
            "error: evaluation.skip",
        ),
        ([f"environment={{{SEEDED}, options.seed=1}}"], "`seed` is given by the run"),
        ([f"environment={{{SEEDED}, held_out=0.1}}"], "a share of the rows"),
    ],
)
def test_validate_refuses_what_preflight_would_on_the_config_alone(config, overrides, refusal):
    path = config('kind = "rl"', 'kind = "evaluate"')
    result = rlrun("validate", path, *(f"--set={each}" for each in overrides))
    assert (result.exit_code, refusal in result.stdout) == (2, True)
