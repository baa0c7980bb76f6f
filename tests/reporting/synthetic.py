"""Run folders that no model made."""

import json

import tomli_w

from orchestrator.records import Grade, Group, Rollout, Turn, settle_failures
from orchestrator.reporting.evaluations import evaluation_record
from orchestrator.store import files
from orchestrator.store.layout import step_name
from orchestrator.store.run_folder import RunFolder, utc_now

HOSTILE = (
    "<script>alert(1)</script></script></pre><img src=https://example.invalid/a onerror=alert(2)>"
    "<!-- \"'><b id=injected>\x1b[31m\x07\ud800 [bold red]x[/] {{ 7*7 }}\n```\n# title\n"
    "![a](https://example.invalid/b) | =SUM(A1)"
)


def rollout(step, task, reward, text="4", sample=0, cause="the judge is down"):
    grade = {"reward": reward, "status": "ok", "detail": "", "components": {"math": reward}}
    if reward is None:
        grade |= {"status": "error", "detail": cause, "components": {}}
    return {
        "stage": "rl", "step": step, "group": 0, "task_id": task, "environment": "sums", "sample": sample, "seed": 1,
        "messages": [{"role": "user", "content": f"What is {task}?"}, {"role": "assistant", "content": text}],
        "segments": [{"prompt_token_ids": [1, 2], "response_token_ids": [3], "loss_mask": [1], "logprobs": [-0.5]}],
        "turns": [{"text": text, "token_count": 1, "finish_reason": "stop", "weights_version": 0, "reward": 0.0}],
        "grade": grade, "stop_reason": "done", "weights_version": 0, "advantage": 0.0,
    }  # fmt: skip


FAILS, OUTAGE = "fails", "outage"
CAUSE, TRACEBACK = "ValueError: no number in `no idea`", "Traceback: rewards.py, line 3"


def groups_of(scores, weights=None):
    """`scores` has each grader's score on each task, or a list of them for several samples. A
    score may also be FAILS or OUTAGE."""

    def grade(own):
        if OUTAGE in own.values():
            return Grade.error("the judge is down")
        failed = [name for name, score in own.items() if score == FAILS]
        parts = {name: float(score) for name, score in own.items() if name not in failed}
        if failed:
            return Grade(0.0, "failed", CAUSE, parts, TRACEBACK, failed)
        return Grade(
            sum((weights or {}).get(name, 1) * parts[name] for name in parts), components=parts
        )

    def played(task, sample, grade):
        messages = [
            {"role": "user", "content": f"What is {task}?"},
            {"role": "assistant", "content": "4"},
        ]
        return Rollout(
            task, "sums", sample, 1, messages, [], [Turn("4", 1, "stop", 0)], grade, "done", 0
        )

    tasks = [
        [each if isinstance(each, list) else [each] for each in task]
        for task in zip(*scores.values(), strict=True)
    ]
    grades = [
        [grade(dict(zip(scores, own, strict=True))) for own in zip(*task, strict=True)]
        for task in tasks
    ]
    settled = iter(settle_failures([each for own in grades for each in own]))
    return [Group([played(f"task-{n}", k, next(settled)) for k in range(len(own))]) for n, own in enumerate(grades)]  # fmt: skip


def graded_config(weights, sets=(), **evaluation):
    """Settings that name these graders, for the set `sums` and any further ones."""
    graders = [{"kind": "math", "name": name, "weight": float(w)} for name, w in weights.items()]
    return {
        "seed": 0,
        "model": {"base": "org/model"},
        "environment": {"kind": "arithmetic", "name": "sums", "graders": graders},
        "evaluation": {"sets": [{"name": name, "data": f"/{name}.jsonl"} for name in sets], **evaluation},
    }  # fmt: skip


def graded_run(path, *evaluations, weights=None, overlap=None, settings=None, **evaluation):
    """Each evaluation has the scores for `groups_of`, by set. A step of training lies between."""
    weights = weights or dict.fromkeys(evaluations[0]["sums"], 1.0)
    config = graded_config(weights, list(evaluations[0])[1:], **evaluation) | (settings or {})
    run = SyntheticRun(path, settings=config)
    for number, sets in enumerate(evaluations):
        run.train(steps=min(number, 1))
        for name, scores in sets.items():
            groups = groups_of(scores, weights)
            record = evaluation_record(name, run.steps, groups, 1.0, weights)
            run.folder.results.add_evaluation(record | {"stage": "rl" if number else None}, groups)
    if overlap:
        run.folder.update_run(overlap={name: [f"task-{n}" for n in own] for name, own in overlap.items()})  # fmt: skip
    return run.end()


def step_line(step, **changes):
    """A healthy one."""
    return {
        "stage": "rl", "step": step, "reward_mean": 0.5, "components": {"math": 0.5}, "rollouts": 4,
        "completion_tokens": 40, "errors": 0, "error_rate": 0.0, "truncated_rate": 0.0, "no_signal_rate": 0.25,
        "staleness_max": 0, "entropy": 0.8, "loss": 0.0, "grad_norm": 1.5, "clip_fraction": 0.0,
        "logprob_gap_max": 2e-5, "kl": 0.001 * step, "skipped_updates": 0, "learning_rate": 2e-5,
        "sampling_seconds": 3.0, "training_seconds": 1.0, "step_seconds": 4.0,
    } | changes  # fmt: skip


class SyntheticRun:
    """One stage of RL. It holds the folder's lock, and so is live, until `end`."""

    def __init__(self, path, name="sums", settings=None):
        self.path, self.folder, self.steps = path, RunFolder.claim(name, path), 0
        settings = {"name": name, "evaluation": {}, "stages": [{"name": "rl", "kind": "rl"}], "tags": {}} | (settings or {})  # fmt: skip
        self.folder.save_config(
            tomli_w.dumps(settings), name=name, command="launch", status="running", started_at=utc_now(), job="rl",
            finished_jobs={}, resumes=[], versions={"rlrun": "0.1.0"}, model="org/model", data_hashes={},
        )  # fmt: skip
        stages = [{"name": "rl", "kind": "rl", "sets": {"sums": "sums"}}]
        files.write_json(self.folder.plan, {"jobs": [], "stages": stages})

    def train(self, steps=1, text="4", cause="the judge is down", **changes):
        for _ in range(steps):
            self.steps += 1
            line = step_line(self.steps, **changes)
            rewards = [None if n < line["errors"] else n % 2 for n in range(line["rollouts"])]
            rollouts = [rollout(self.steps, f"sum-{self.steps}", r, text, n, cause) for n, r in enumerate(rewards)]  # fmt: skip
            self.write("train/rl", map(json.dumps, rollouts), "metrics.jsonl", line)
        return self

    def evaluate(self, correct, tasks=40, text="4", prefix="task", **changes):
        rewards = {f"{prefix}-{n}": [float(n < correct)] for n in range(tasks)}
        line = {
            "set": "sums", "step": self.steps, "samples": 1, "pass_reward": 1.0, "errors": 0, "error_rate": 0.0,
            "truncated_rate": 0.0, "components": {}, "mean_tokens": 1.0, "rewards": rewards, "stage": "rl" if self.steps else None,
        } | changes  # fmt: skip
        rollouts = [rollout(self.steps, task, own[0], text) for task, own in rewards.items()]
        self.write("eval/sums", map(json.dumps, rollouts), "evaluations.jsonl", line)
        return self

    def write(self, where, rollouts, index, line):
        """Without the store's syncing, which would take most of a test's time."""
        file = self.path / "rollouts" / where / f"{step_name(self.steps)}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"{each}\n" for each in rollouts))
        with (self.path / index).open("a") as lines:
            lines.write(json.dumps(line) + "\n")

    def end(self, status="succeeded", error=None):
        if status != "killed":
            self.folder.finish(status, error)
        self.folder.lock.release()
        return self


def improving_run(path):
    return SyntheticRun(path).evaluate(8, text="no idea").train(10).evaluate(30).end()


def hostile_run(path):
    """With such text wherever a model, a grader or a data file has a say."""
    run = SyntheticRun(path, "</title><script>alert(3)</script>")
    run.evaluate(8, text=HOSTILE, prefix=HOSTILE)
    run.train(2, text=HOSTILE, cause=HOSTILE, errors=1, components={HOSTILE: 1})
    return run.evaluate(30, text=HOSTILE, prefix=HOSTILE).end("failed", HOSTILE)
