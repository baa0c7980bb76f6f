"""Google Research's MBPP, read from beside the repository."""

import gzip
import json

import pytest

from tests.configs import write
from tests.project import ROOT, rlrun, write_lines

DATA = ROOT.parent / "shared/data/mbpp.jsonl.gz"
CONFIG = "[environment]\nkind = 'dataset'\ngraders = [{ kind = 'unit_tests', timeout_s = 60 }]"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.exists(), reason="no MBPP")]


def test_every_reference_solution_passes_as_it_does_in_plain_python(tmp_path):
    rows = map(json.loads, gzip.decompress(DATA.read_bytes()).splitlines())
    answered = [row | {"completion": f"```python\n{row['code']}\n```"} for row in rows]
    file = write_lines(tmp_path / "rows.jsonl", answered)
    result = rlrun("grade", write(tmp_path / "config.toml", CONFIG), file)
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1] * 974
