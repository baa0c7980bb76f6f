"""Every config in the manual validates, without so much as a warning."""

import gzip
import json
import shutil

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.images.drawing import draw
from orchestrator.images.files import file_content
from tests.configs import faults, write
from tests.docs import programs
from tests.docs.pages import blocks, example
from tests.project import rlrun, write_lines

BASE = """
    [model]
    base = "org/model"
    [environment]
    kind = "dataset"
    train = "train.jsonl"
    graders = [{ kind = "exact" }]
"""
LANGUAGES = {"", "text", "sh", "toml", "jinja", "json", "python", "yaml"}
TEXT_COLUMNS = ("prompt", "question", "message", "city", "answer")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has the files that the examples name, and stand-ins for the packages that they import."""
    (trl := tmp_path / "installed/trl").mkdir(parents=True)
    write(trl / "__init__.py", "")
    write(
        trl / "rewards.py",
        "def get_soft_overlong_punishment(max_completion_len, soft_punish_cache): ...",
    )
    for package in ("reasoning_gym", "textarena"):
        write(trl.parent / f"{package}.py", "")
    monkeypatch.syspath_prepend(trl.parent)
    rows = [dict.fromkeys(TEXT_COLUMNS, str(n)) for n in range(200)]
    write_lines(tmp_path / "train.jsonl", rows)
    write_lines(tmp_path / "hard.jsonl", [{"problem": f"{n} + 0", "solution": n} for n in range(9)])
    problem = {"starter_code": "", "input_output": '{"inputs": ["1"], "outputs": ["1"]}'}
    write_lines(tmp_path / "apps.jsonl", [problem | {"question": str(n)} for n in range(200)])
    table = "question,answer\n" + "".join(f"{n},{n}\n" for n in range(40))
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(table.encode()))
    demo = example("reference/training.md", '{"messages"')
    write(tmp_path / "demos.jsonl", *(demo.replace("2 + 3", f"{n} + {5 - n}") for n in range(40)))
    pair = example("reference/preferences.md", '"rejected"')
    write(tmp_path / "pairs.jsonl", *(pair.replace("2 + 3", f"{n} + {5 - n}") for n in range(40)))
    write(tmp_path / "rewards.py", programs.REWARD)
    write(tmp_path / "replies.jsonl", (tmp_path / "demos.jsonl").read_text())
    write(tmp_path / "reward_weighted.py", programs.STAGE)
    write(tmp_path / "prepare.py", programs.MAP)
    write(tmp_path / "requirements.txt", "numpy")
    write(tmp_path / "script.py", "def get_dataset(): ...")
    write(tmp_path / "grpo_gsm8k.py", programs.TRL_SCRIPT)
    write(tmp_path / "tools.py", programs.TOOL)
    write(tmp_path / "calls.py", programs.CALL_REWARD)
    write(tmp_path / "server.py", programs.MCP_SERVER)
    write(tmp_path / "agent.py", programs.AGENT)
    write(tmp_path / "guessing.py", programs.GAME)
    write(tmp_path / "nim.py", programs.NIM)
    write(tmp_path / "support.py", programs.SUPPORT)
    write(tmp_path / "shop.py", programs.SQL_AGENT)
    write(tmp_path / "puzzles.py", programs.REASONING_GYM)
    write(tmp_path / "arena.py", programs.TEXTARENA)
    write(tmp_path / "labels.py", programs.LABELS)
    for side in range(1, 41):
        (own := tmp_path / "photos" / ("cat", "dog")[side % 2]).mkdir(parents=True, exist_ok=True)
        (own / f"{side}.bmp").write_bytes(file_content(draw(side, [])))
    shutil.copytree(CONFIGS / "harbor" / "tasks", tmp_path / "tasks")
    for name in ("base.toml", "config.toml"):
        write(tmp_path / name, BASE)
    return tmp_path


def test_every_block_is_of_a_language_that_these_tests_know():
    unknown = [str(block) for block in blocks() if block.language not in LANGUAGES]
    unmarked = [str(block) for block in blocks("", "text") if block.text.startswith("rlrun ")]
    assert unknown + unmarked == []


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_a_config_or_a_fragment_over_a_small_one_validates(block, folder):
    is_whole = "variety" in block.text or block.text.startswith("extends")
    config = write(
        folder / "example.toml", "" if is_whole else 'extends = "base.toml"\n', block.text
    )
    assert faults(config) == []


@pytest.mark.parametrize("block", blocks("jinja"), ids=str)
def test_a_template_renders_to_a_valid_config(block, folder):
    is_whole = "[model]" in block.text
    config = write(folder / "run.toml.j2", "" if is_whole else BASE, block.text)
    variables = () if is_whole else ("--var", "language=French")
    result = rlrun("validate", config, "--strict", *variables)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("block", blocks("json"), ids=str)
def test_json_parses(block):
    assert isinstance(json.loads(block.text), dict)
