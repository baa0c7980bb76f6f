import json

import pytest
import tomli_w

from orchestrator.integrations.games.wordle import WordleConfig, split_words
from tests import tiny
from tests.project import Run, read_lines, rlrun

WORDLE = {"kind": "wordle", "word_length": 3, "guesses": 3, "held_out": 4}
SOKOBAN = {"kind": "sokoban", "size": 4, "max_solution": 3, "spare_moves": 0, "held_out": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture
def write(tmp_path, model):
    def write(environment, **sections):
        rollout = {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4, "snapshots": True}
        usual = {"model": {"base": str(model)}, "rollout": rollout, "training": {"steps": 1}}
        path = tmp_path / "config.toml"
        path.write_text(tomli_w.dumps(usual | {"environment": environment} | sections))
        return path

    return write


def launch(config, name="run"):
    result = rlrun("launch", config, "--run-dir", config.parent / name)
    assert result.exit_code == 0, result.output
    assert "also trained on" not in result.output
    return Run(config.parent / name)


@pytest.mark.parametrize("game", [WORDLE, SOKOBAN], ids=["wordle", "sokoban"])
def test_a_game_trains_on_the_tokens_that_were_sampled(game, write, model):
    run = launch(write(game))
    rollouts = run.rollouts("train")
    tiny.assert_logprobs_reproduce(model, rollouts)
    assert {len(rollout["turns"]) for rollout in rollouts} == {3}
    assert all(turn["snapshot"] for rollout in rollouts for turn in rollout["turns"])
    assert run.metrics[0]["components"]["solved"] == 0
    assert run.summary["evaluations"][0]["n"] == 4


def test_demos_are_won_games_of_training_tasks_and_the_same_each_time(write, tmp_path):
    config = write([{"kind": "wordle", "weight": 3.0}, SOKOBAN, {"kind": "arithmetic"}])
    for name, *flags in (
        ["a"],
        ["b"],
        ["seeded", "--set", "seed=1"],
        ["one", "--environment", "sokoban"],
    ):
        assert rlrun("demos", config, "-o", tmp_path / name, "-n", 40, *flags).exit_code == 0
    rows = read_lines(tmp_path / "a")
    assert rows == read_lines(tmp_path / "b") != read_lines(tmp_path / "seeded")
    assert {row["environment"] for row in read_lines(tmp_path / "one")} == {"sokoban"}
    games = [row for row in rows if row["environment"] == "wordle"]
    assert (len(rows), len(games)) == (40, 30)
    trained, _ = split_words(WordleConfig(kind="wordle"))
    for game in games:
        guesses = [each["content"] for each in game["messages"][1::2]]
        assert set(guesses) <= set(trained)
        assert game["task_id"] == f"word-{game['messages'][-1]['content']}"


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        ({"kind": "arithmetic"}, [], "has a solver"),
        (WORDLE, ["--environment", "wordel"], "did you mean `wordle`"),
        (WORDLE, ["-n", "100001"], "at most 100,000"),
        (WORDLE, ["-o", "."], "already exists"),
        (WORDLE | {"guesses": 1}, [], "raise `guesses`"),
    ],
)
def test_demos_says_why_it_writes_nothing(environment, flags, message, write, tmp_path):
    result = rlrun("demos", write(environment), "-o", tmp_path / "out.jsonl", *flags)
    assert result.exit_code == 2
    assert message in result.output
    assert not (tmp_path / "out.jsonl").exists()


def test_a_stage_learns_from_the_solver_as_from_its_file_and_resumes(write, tmp_path):
    stage = {"kind": "sft", "validation_rows": 0, "batch_size": 4}
    training = {"steps": 3, "schedule": "constant"}
    config = write(WORDLE, stages=[stage | {"data": "demos.jsonl"}], training=training)
    rlrun("demos", config, "-o", tmp_path / "demos.jsonl", "-n", 10)
    from_file = launch(config, "from-file")

    played = launch(
        write(WORDLE, stages=[stage | {"demonstrations": 10}], training=training | {"steps": 1})
    )
    played.resume("--set", "training.steps=3")
    assert [line["loss"] for line in played.metrics] == [line["loss"] for line in from_file.metrics]


def test_the_plan_counts_the_steps_of_played_demonstrations(write):
    stage = {"kind": "sft", "demonstrations": 21, "batch_size": 10, "epochs": 1}
    config = write(WORDLE, stages=[stage], training={})
    jobs = json.loads(rlrun("plan", config, "--json").stdout)["jobs"]
    assert [job["steps"] for job in jobs if job["kind"] == "sft"] == [2]
    metrics = launch(config).metrics
    assert len(metrics) == 2
    assert metrics[-1]["validation_loss"] > 0


@pytest.mark.parametrize(
    ("environment", "sections", "key", "message"),
    [
        (WORDLE | {"word_length": 9}, {}, "environment", "0 words of 9 letters"),
        (WORDLE | {"held_out": 200}, {}, "environment", "lower `held_out` to at most"),
        (WORDLE | {"words": "absent.txt"}, {}, "environment.words", "there is no file"),
        (WORDLE | {"words": "config.toml", "word_length": 19}, {}, "environment.words", "0 words"),
        (SOKOBAN | {"min_solution": 4}, {}, "environment.min_solution", "is above"),
        (SOKOBAN | {"walls": 99}, {}, "environment", "found no level"),
        (SOKOBAN, {"rollout": {"max_turns": 2}}, "rollout.max_turns", "cuts short"),
        (SOKOBAN, {"evaluation": {"instances": 5}}, "evaluation.instances", "only 4 tasks"),
        (
            {"kind": "arithmetic"},
            {"stages": [{"kind": "sft", "demonstrations": 5}]},
            "stages.0.demonstrations",
            "with a solver",
        ),
        (
            WORDLE,
            {"stages": [{"kind": "sft", "demonstrations": 5, "data": "x"}]},
            "stages.0.demonstrations",
            "when `data` is set",
        ),
    ],
)
def test_validate_finds_what_would_spoil_a_game(environment, sections, key, message, write):
    found = json.loads(rlrun("validate", write(environment, **sections), "--format", "json").stdout)
    assert any(each["key"] == key and message in each["message"] for each in found), found
