import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from orchestrator.launch.run import record_failure
from orchestrator.reporting import writer
from orchestrator.store import files
from orchestrator.wording import CONTROL_CHARACTERS, printable
from tests.project import ROOT, Run, rlrun
from tests.reporting.synthetic import HOSTILE, SyntheticRun, hostile_run, improving_run


def test_it_rebuilds_all_three_files_without_torch(tmp_path):
    run = improving_run(tmp_path / "run")
    program = "import sys; sys.modules['torch'] = None; from orchestrator.cli.app import app; app()"
    done = subprocess.run([sys.executable, "-c", program, "report", run.path], capture_output=True, text=True, cwd=ROOT)  # fmt: skip
    assert done.returncode == 0, done.stderr
    verdict, path = done.stdout.splitlines()
    assert verdict.startswith("Better on sums: 0.200 at step 0, 0.750 at step 10")
    assert path == f"Report: {run.path}/report.html"
    assert Run(run.path).summary["improvement"]["delta"] == pytest.approx(0.55)
    assert verdict in run.folder.report.read_text()
    assert "Better on sums" in run.folder.page.read_text()


def test_a_folder_of_the_first_format_renders_and_keeps_its_summary(tmp_path):
    run = Run(shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run"))
    before = run.summary
    assert rlrun("report", run.path).exit_code == 0
    assert run.summary["improvement"]["delta"] == before["improvement"]["delta"]
    assert run.summary.keys() >= before.keys()
    page = (run.path / "report.html").read_text()
    assert "rl: sampling and grading" in page
    assert "Training: sft" in page


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("status", "words"),
    [("running", "is still going,"), ("killed", "was killed"), ("failed", "failed"), ("interrupted", "was interrupted")],
)  # fmt: skip
def test_an_unfinished_run_says_so_everywhere(tmp_path, status, words, steps):
    run = SyntheticRun(tmp_path / "run").train(steps)
    if status != "running":
        run.end(status)
    printed = rlrun("report", run.path).stdout
    assert Run(run.path).summary["status"] == run.folder.status() == status
    for text in (printed, run.folder.report.read_text(), run.folder.page.read_text()):
        assert f"The run {words} after {steps} training steps" in text
    run.folder.lock.release()


def test_a_run_killed_before_its_plan_or_in_mid_line_has_a_report(tmp_path):
    run = SyntheticRun(tmp_path / "run").end("killed")
    run.folder.plan.unlink()
    (run.path / "metrics.jsonl").write_text('{"stage": "r')
    assert "was killed after 0" in rlrun("report", run.path).stdout
    assert (run.path / "metrics.jsonl").read_text() == '{"stage": "r'


def test_status_tells_of_a_resume_that_was_refused_after_it_was_submitted(tmp_path):
    run = improving_run(tmp_path / "run")
    run.folder.logs.mkdir(exist_ok=True)
    run.folder.refusal.write_text("the reward fails on everything\n")
    assert "resume was refused: the reward fails" in rlrun("status", run.path).stdout


def test_it_leaves_the_drafts_of_a_live_run_alone(tmp_path):
    run = SyntheticRun(tmp_path / "run").train()
    with files.atomically(run.folder.summary) as draft:
        draft.write_text("the run's own")
        assert rlrun("report", run.path).exit_code == 0
    assert run.end().folder.summary.read_text() == "the run's own"
    assert not list(run.path.glob(files.DRAFTS))


@pytest.mark.parametrize("moment", ["summary.json", "report.md", "report.html"])
def test_a_run_that_ends_just_before_a_write_keeps_its_last_word(tmp_path, monkeypatch, moment):
    run, write_text = SyntheticRun(tmp_path / "run").evaluate(8).train(), files.write_text

    def end_then_write(path, text, is_shared=False):
        if is_shared and path.name == moment and run.folder.status() == "running":
            writer.write_reports(run.train().evaluate(30).end().folder)
        write_text(path, text, is_shared)

    monkeypatch.setattr(files, "write_text", end_then_write)
    assert rlrun("report", run.path).stdout.startswith("Better on sums")
    assert Run(run.path).summary["status"] == "succeeded"
    assert "still going" not in run.folder.report.read_text() + run.folder.page.read_text()


def test_a_page_that_cant_be_built_costs_nothing_else(tmp_path, monkeypatch, caplog):
    run = SyntheticRun(tmp_path / "run").train()
    rlrun("report", run.path)
    monkeypatch.setattr(writer, "render_run_page", lambda *_: 1 / 0)
    record_failure(run.folder, RuntimeError("out of memory"))
    run.folder.lock.release()
    assert Run(run.path).summary["error"] == "out of memory"
    assert "out of memory" in run.folder.report.read_text()
    assert "report.html could not be written (ZeroDivisionError" in caplog.text
    assert not run.folder.page.exists()  # the earlier one said that the run was going


def test_what_is_no_run_or_cant_be_written_is_explained(tmp_path):
    run = improving_run(tmp_path / "run")
    run.folder.page.mkdir()
    for path, words in ((tmp_path, "is not a run folder"), (run.path, "can't write a report")):
        result = rlrun("report", path)
        assert (result.exit_code, words in result.stderr) == (2, True)


def test_hostile_text_stays_text_in_markdown_and_the_terminal(tmp_path):
    run = hostile_run(tmp_path / "run")
    printed, text = rlrun("report", run.path).stdout, run.folder.report.read_text()
    assert printable(HOSTILE) in printed
    assert not CONTROL_CHARACTERS.search(printed + text + run.folder.page.read_text())
    blocks = MarkdownIt().enable("table").parse(text)
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    assert not kinds & {"html_block", "html_inline", "image", "link_open"}
    assert printable(HOSTILE) + "\n" in [block.content for block in blocks if block.type == "fence"]
    assert [block.tag for block in blocks if block.type == "heading_open"].count("h1") == 1


def test_the_markdown_says_what_a_reward_is_made_of_and_whether_tools_were_called(tmp_path):
    parts = {"components": {"looked": 0.25, "a|b": 0.5}, "turns_mean": 1.5, "tool_calls_mean": 0.5}
    run = SyntheticRun(tmp_path / "run").evaluate(8).train(loss=-1e-9).evaluate(9, **parts).end()
    writer.rebuild_reports(run.folder)
    report = run.folder.report.read_text()
    assert "| sums | 1 | looked 0.250, a\\|b 0.500 | 1.50 | 0.50 |" in report
    assert "4 rollouts in 1 step," in report
    assert "-0.0000" not in report
