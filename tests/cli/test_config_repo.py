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
