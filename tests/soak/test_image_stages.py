import shutil

import pytest

from tests.launch.test_images import succeed, write_project
from tests.project import read_lines

pytestmark = pytest.mark.soak


def test_images_last_through_stages_and_a_fork(tmp_path, vision_model):
    (tmp_path / "rewards.py").write_text("def score(completion):\n    return sum(map(ord, completion)) % 7 / 6\n")  # fmt: skip
    config = write_project(
        tmp_path,
        model={"base": str(vision_model("idefics3"))},
        rollout={"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 3},
        training={"steps": 1},
        stages=[
            {"kind": "generate", "min_reward": 0, "keep_cut_off": True},
            {"kind": "sft", "data": "stage:generate", "validation_rows": 0},
            {"kind": "dpo", "data": "stage:generate", "validation_rows": 0},
            {"kind": "rl"},
        ],
    )
    graders = 'environment.graders=[{kind="python", function="%s:score"}]' % (tmp_path / "rewards.py")  # fmt: skip
    succeed("launch", config, "--run-dir", run := tmp_path / "run", "--set", graders)
    succeed("fork", run, "--step", 2, "--run-dir", fork := tmp_path / "fork")
    shutil.rmtree(run)
    assert len(list((fork / "images").iterdir())) == 4
    (pairs,) = fork.glob("stages/generate/pairs.jsonl")
    assert (pairs.parent / read_lines(pairs)[0]["prompt"][0]["content"][0]["path"]).is_file()
    assert not list((fork / "model").rglob("*.png"))
