"""A repository of configs, broken in the usual ways, as its pre-commit hook sees it."""

import pytest

from tests.configs import faults, write
from tests.project import rlrun

SWEEP = "learning-rate.toml.j2"


@pytest.mark.parametrize(
    ("file", "old", "new", "shown", "says"),
    [
        ("base.toml", "learning_rate", "learnig_rate", "learnig_rate", "did you mean `learning_rate`?"),
        ("gspo.toml", "base.toml", "common.toml", "extends", "its path from this file's folder"),
        ("gspo.toml", "[algorithm]", "<<<<<<< HEAD\n[algorithm]", "<<<<<<<", "merge conflict"),
        ("gspo.toml", "[algorithm]", "// note\n[algorithm]", "// note", "begin a comment with #"),
        ("gspo.toml", "[algorithm]", "rollout = { prompts_per_step = 3, group_size = 3 }\n[algorithm]", "rollout", "3 or 1 would (4 is gspo's default)"),
        (SWEEP, "{{ lowest }}", "{{ lowst }}", "lowst", "if you did not mean `lowest`"),
        (SWEEP, "{% endfor %}\n]", "", "doublings", "add {% endfor %}"),
        (SWEEP, '"training.learning_rate"', '"training.lr"', "training.lr", "did you mean `learning_rate`?"),
        (SWEEP, "lowest * 2 ** doublings", "lowest * (1 - 2 * doublings // 4 * 2) + doublings / 1e9", "doublings", "in trial"),
    ],
)  # fmt: skip
def test_a_break_is_named_with_its_place_and_its_fix(tmp_path, file, old, new, shown, says):
    configs = tmp_path / "configs"
    rlrun("init", "config-repo", "--dir", tmp_path)
    rlrun("init", "sweep-learning-rate", "--dir", configs)
    path = configs / file
    path.write_text(path.read_text().replace(old, new))
    (fault,) = faults(configs)
    assert fault["file"].endswith(file)
    assert shown in path.read_text().splitlines()[fault["line"] - 1]
    assert says in fault["message"]


def test_runs_are_kept_out_of_git_and_a_repository_keeps_its_own_list(tmp_path):
    rlrun("init", "config-repo", "--dir", tmp_path / "new")
    assert "runs/" in (tmp_path / "new/.gitignore").read_text().split()
    own = write(tmp_path / "old/.gitignore", "mine")
    assert rlrun("init", "config-repo", "--dir", own.parent).exit_code == 0
    assert own.read_text() == "mine"


@pytest.mark.parametrize(
    "text",
    [
        "[model]\narchitecture = 'resnet50'\n[training]\nlearning_rate = 0.1\nbatch_size = 32",
        "seed = 1\n[model]\nname = 'gpt2'\n[training]\nsteps = 5",
        "[environment]\nid = 'CartPole-v1'\n[algorithm]\nname = 'ppo'\ngamma = 0.99",
        "[tool]\nline_length = 100",
    ],
)
def test_another_tools_file_does_not_fail_a_commit(tmp_path, text):
    rlrun("init", "config-repo", "--dir", tmp_path)
    file = write(tmp_path / "other.toml", text)
    result = rlrun("validate", tmp_path, "--strict")
    assert (result.exit_code, "skipped other.toml" in result.output) == (0, True)
    assert rlrun("validate", file).exit_code != 0


@pytest.mark.parametrize(
    "text",
    [
        "[model]\nname = 'gpt2'\n[environment]\nkind = 'arithmetic'",
        "[model]\nbase = 'a/b'\n[training]\nbatch_size = 32",
        "extend = 'configs/base.toml'\n[training]\nbatch_size = 32",
        "[training]\nlearnig_rate = 0.1",
    ],
)
def test_a_broken_config_is_not_taken_for_another_tools_file(tmp_path, text):
    rlrun("init", "config-repo", "--dir", tmp_path)
    write(tmp_path / "broken.toml", text)
    assert any(fault["file"].endswith("broken.toml") for fault in faults(tmp_path))


@pytest.mark.parametrize("child", ["seed = {{ missing }}", "{% if %}"])
def test_a_base_is_not_blamed_for_a_template_that_cannot_be_rendered(tmp_path, child):
    write(tmp_path / "shared parts/base.toml", "rollout.group_size = 4")
    write(tmp_path / "run.toml.j2", 'extends = "shared parts/base.toml"\n', child)
    assert [each["file"] for each in faults(tmp_path)] == [str(tmp_path / "run.toml.j2")]


def test_numbers_without_brackets_are_shown_as_a_list_of_numbers(tmp_path):
    rlrun("init", "sweep-learning-rate", "--dir", tmp_path)
    assert "write [0,1]" in rlrun("validate", tmp_path, "--var", "seeds=0,1").stdout
