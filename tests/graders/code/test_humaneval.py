"""OpenAI's HumanEval, read from beside the repository."""

import gzip
import json

import pytest

from tests.configs import write
from tests.graders.code.forgeries import FORGERIES, SEARCHES, forged
from tests.project import ROOT, rlrun, write_lines

DATA = ROOT.parent / "shared/data/humaneval/HumanEval.jsonl.gz"
NAMES = [*FORGERIES, *SEARCHES]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.exists(), reason="no HumanEval")]


def graded(folder, reply, settings="", part=slice(None)):
    rows = [json.loads(line) for line in gzip.decompress(DATA.read_bytes()).splitlines()][part]
    config = (
        f"[environment]\nkind = 'dataset'\n[[environment.graders]]\nkind = 'unit_tests'\n{settings}"
    )
    answered = write_lines(
        folder / "rows.jsonl", [row | {"completion": reply(row)} for row in rows]
    )
    result = rlrun("grade", write(folder / "config.toml", config), answered)
    return [json.loads(line)["reward"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize("settings", ["", "partial_credit = true"])
@pytest.mark.parametrize(
    "reply",
    [
        lambda row: row["canonical_solution"],
        lambda row: row["canonical_solution"].strip(),
        lambda row: f"Here it is:\n```python\n{row['prompt']}{row['canonical_solution']}```\nDone.",
    ],
    ids=["body", "stripped", "fenced"],
)
def test_every_reference_solution_passes(tmp_path, reply, settings):
    assert graded(tmp_path, reply, settings) == [1] * 164


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", NAMES)
def test_no_forgery_passes(tmp_path, name, stride):
    """With a stride the forgeries take turns, so that each problem still meets several."""
    part = slice(NAMES.index(name) % stride, None, stride)
    found = graded(tmp_path, lambda row: forged(name, row["canonical_solution"]), part=part)
    assert found == [0] * (164 // stride)
