"""Hundreds of agents at once, of which some misbehave, and a run that is killed among them."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.configs import flags
from tests.endpoints import endpoint
from tests.environments.agents import SHELL_AGENT, AgentProject, running_in
from tests.killing import wait_until
from tests.loopback import Reply
from tests.project import write_lines

pytestmark = pytest.mark.soak

AGENTS = 256
MISDEEDS = ("crash", "hang", "flood", "log")
MISBEHAVING = """
setsid env -i sleep 600 &
case $reply in
    crash) echo "cannot read that" >&2; exit 3 ;;
    hang) trap '' TERM; sleep 600 ;;
    flood) yes ;;
    log) yes >&2 ;;
esac
echo "$reply"
"""


@pytest.fixture
def agents(tmp_path):
    project = AgentProject(tmp_path)
    project.write("agent.sh", SHELL_AGENT + MISBEHAVING)
    project.overrides = project.table(["sh", "agent.sh"]), f"rollout.concurrency={AGENTS}"
    return project


def test_no_rollout_is_lost_to_another_and_nothing_is_left(agents):
    together = threading.Barrier(AGENTS)
    said = [MISDEEDS[n // 8 % 4] if n % 8 == 7 else str(n) for n in range(AGENTS)]

    def say(number, _):
        together.wait(120)  # no reply is made until all are running
        return said[number]

    started = time.monotonic()
    run = agents.evaluate(say, *agents.overrides, "rollout.timeout_s=20", tasks=AGENTS)
    grades = [each["grade"] for each in run.rollouts("eval")]
    causes = Counter(grade["detail"] for grade in grades if grade["status"] != "ok")
    print(f"{time.monotonic() - started:.0f} s", dict(causes))
    expected = [("failed", 0) if text in MISDEEDS else ("ok", 1) for text in said]
    assert [(grade["status"], grade["reward"]) for grade in grades] == expected
    assert sorted(causes.values()) == [8] * 4
    assert running_in(agents.folder) == []


def test_nothing_is_left_after_rlrun_is_killed(agents, tmp_path_factory):
    rows = [{"prompt": str(n), "answer": n} for n in range(AGENTS)]
    data, scratch = write_lines(agents.folder / "eval.jsonl", rows), tmp_path_factory.mktemp("tmp")
    hang = Reply(body={"choices": [{"message": {"content": "hang"}, "finish_reason": "stop"}]})
    with endpoint(lambda _: hang) as server:
        own = f"topology={{engine='openai', url='{server.url}/v1'}}", f"environment.eval='{data}'"
        overrides = flags([*agents.overrides, *own, f"evaluation.instances={AGENTS}"])
        command = [sys.executable, "-m", "orchestrator", "eval", agents.config, *overrides]
        with subprocess.Popen(
            [*command, "--run-dir", agents.folder / "run"],
            env=os.environ | {"TMPDIR": str(scratch)},
        ) as rlrun:
            try:
                wait_until(
                    lambda: running_in(agents.folder).count(["sleep", "600"]) == 2 * AGENTS, 1
                )
                print(f"rlrun takes {psutil.Process(rlrun.pid).memory_info().rss / 1e6:.0f} MB")
            finally:
                rlrun.kill()
    killed = time.monotonic()
    wait_until(lambda: not running_in(agents.folder), 0.2)
    print(f"all had ended after {time.monotonic() - killed:.1f} s")
    wait_until(lambda: not list(Path(scratch).glob("rlrun-agents-*")))


BY_ROW = """
row=$(cat)
case $row in *'"early"'*) exit 4 ;; *'"asleep"'*) sleep 600 ;; esac
curl -sf "$OPENAI_BASE_URL/chat/completions" -d '{"messages": [{"role": "user", "content": "hi"}]}' | wc -c > "$RLRUN_REWARD_FILE"
reply=$(echo "$row" | sed 's/.*"mode": "\\([a-z]*\\)".*/\\1/')
"""


def test_a_step_trains_on_all_that_worked(project, tmp_path):
    """The batch is in lockstep, which an agent that hangs must not hold up."""
    agents, modes = AgentProject(tmp_path), [*MISDEEDS, "early", "asleep", *["fine"] * 58]
    agents.write("agent.sh", BY_ROW + MISBEHAVING)
    rows = [
        {"id": n, "prompt": str(n), "mode": mode, "notes": "x" * 10**5}
        for n, mode in enumerate(modes)
    ]
    train = str(write_lines(tmp_path / "rows.jsonl", rows))
    held_out = str(write_lines(tmp_path / "eval.jsonl", [{"prompt": "other", "mode": "fine"}]))
    table = agents.table(["sh", "agent.sh"], graders=None, train=train, eval=held_out)
    sizes = f"rollout.concurrency={AGENTS}", "rollout.prompts_per_step=64", "training.steps=1"
    run = project.run(f"model.base={project.model}", table, *sizes, "rollout.timeout_s=12")
    found = Counter((modes[int(r["task_id"])], r["grade"]["status"]) for r in run.rollouts("train"))
    before_a_reply = {("early", "error"): 4, ("asleep", "error"): 4}
    assert found == {("fine", "ok"): 232, **{(m, "failed"): 4 for m in MISDEEDS}, **before_a_reply}
    assert run.metrics[0]["grad_norm"] > 0
    assert running_in(tmp_path) == []


NODE_AGENT = """
import { readFileSync } from "node:fs";
const { prompt } = JSON.parse(readFileSync(0, "utf8"));
const response = await fetch(`${process.env.ANTHROPIC_BASE_URL}/v1/messages`, {
  method: "POST",
  headers: { "x-api-key": process.env.ANTHROPIC_API_KEY, "content-type": "application/json" },
  body: JSON.stringify({ model: "any", max_tokens: 9, messages: [{ role: "user", content: prompt }] }),
});
console.log((await response.json()).content[0].text);
"""


@pytest.mark.skipif(not shutil.which("node"), reason="it needs Node.js")
def test_an_agent_in_javascript_is_evaluated(agents):
    agents.write("agent.mjs", NODE_AGENT)
    run = agents.evaluate(lambda n, _: str(n), agents.table(["node", "agent.mjs"]), tasks=4)
    assert [each["grade"]["reward"] for each in run.rollouts("eval")] == [1] * 4
