"""`sandbox.requirements` from the command line: in validation and in a run folder."""

import pytest

from tests.configs import MINIMAL, only_fault, write
from tests.project import rlrun, write_lines
from tests.sandbox.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("sandbox_cache")
SETTINGS = "sandbox.requirements=requirements.txt", "environment.graders=[{kind='unit_tests'}]"
PASSWORD = "pa55-of-my-own-index"


def coding_project(project, monkeypatch, requirements):
    monkeypatch.chdir(project.folder)
    row = {"entry_point": "f", "test": "assert f() == '1.0'"}
    row["canonical_solution"] = "    import dep\n    return dep.VERSION"
    rows = [row | {"prompt": f"def f():\n    y = {n}\n"} for n in range(12)]
    write_lines(project.folder / "train.jsonl", rows)
    make_wheel(project.folder / "wheels", "dep")
    write(project.folder / "requirements.txt", requirements)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "there is no file"), ("a\nb=1", "r.txt:2: 'b=1' is not a")]
)
def test_validate_reads_the_file_beside_the_config(tmp_path, text, message):
    if text:
        write(tmp_path / "r.txt", text)
    fault = only_fault(write(tmp_path / "c.toml", MINIMAL, "[sandbox]\nrequirements = 'r.txt'"))
    assert message in fault


@pytest.mark.soak
def test_a_run_uses_it_keeps_its_password_out_and_notices_a_change(project, monkeypatch):
    index = f"--extra-index-url https://ann:{PASSWORD}@index.invalid/simple"
    coding_project(project, monkeypatch, f"--no-index\n{index}\n-f wheels\n-r base.txt")
    base = write(project.folder / "base.txt", "dep")
    run = project.run(*SETTINGS, "training.steps=1")  # preflight runs each reference solution
    saved = [each for each in run.path.rglob("*") if each.is_file()]
    assert base.read_bytes() in [each.read_bytes() for each in saved]
    assert not [each for each in saved if PASSWORD.encode() in each.read_bytes()]
    write(base, "dep==1.0")
    refusal = rlrun("resume", run.path, "--set", "training.steps=2")
    assert refusal.exit_code == 2
    assert str(base) in refusal.stderr
