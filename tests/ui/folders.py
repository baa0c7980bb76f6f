"""Folders for `rlrun ui` to show, a server over them, and a reader of its pages."""

import html
import re
import threading
from contextlib import contextmanager

from orchestrator.records import Grade, Group, Rollout, Segment, ToolCall, Turn
from orchestrator.serving.address import listen, url_of
from orchestrator.store import files
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.ui.server import UiServer
from orchestrator.ui.site import Site
from tests.reporting.synthetic import SyntheticRun, graded_config, graded_run, step_line


@contextmanager
def serving(folder, token="", time_limit_s=60):
    site = Site(folder, time_limit_s)
    with UiServer(listen("127.0.0.1", 0, "--host", "--port"), site, token) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield url_of(server.socket)
        finally:
            server.shutdown()
            thread.join()


def words(page):
    """What a reader sees of some HTML, on one line."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def links(page):
    return list(dict.fromkeys(map(html.unescape, re.findall(r'<a [^>]*href="(/[^"]*)"', page))))


class Reader:
    def __init__(self, folder, time_limit_s=60):
        self.site = Site(folder, time_limit_s)

    def __call__(self, target, status=200):
        response = self.site.respond(target)
        assert response.status == status, words(response.text)
        return words(response.text)

    def html(self, target):
        return self.site.respond(target).text

    def crawl(self, most=80):
        """Each page that links lead to, by address."""
        pages, waiting = {}, ["/"]
        while waiting and len(pages) < most:
            response = self.site.respond(target := waiting.pop(0))
            assert response.status == 200, target
            pages[target] = response.text
            found = links(response.text) if response.media_type == "text/html" else []
            waiting += [each for each in found if each not in (*pages, *waiting) and "sort=" not in each][:12]  # fmt: skip
        return pages


def planned_run(path, steps=20, **settings):
    """A live run whose plan says how long it is."""
    run = SyntheticRun(path, path.name, graded_config({"math": 1}) | settings)
    plan = run.folder.planned() | {"jobs": [{"name": "rl", "steps": steps}]}
    files.write_json(run.folder.plan, plan)
    return run


def reply(task, reward, text="4", sample=0, prompt=None, **fields):
    messages = [
        {"role": "user", "content": prompt or f"What is {task}?"},
        {"role": "assistant", "content": text},
    ]
    given = {
        "task_id": task, "environment": "sums", "sample": sample, "seed": 1, "messages": messages,
        "segments": [Segment([1, 2], [3], [1], [-0.5])], "turns": [Turn(text, 1, "stop", 0)],
        "grade": Grade(reward, components={"math": reward}), "stop_reason": "done", "weights_version": 0,
    }  # fmt: skip
    return Rollout(**given | fields)


def add_step(run, *groups):
    """Saves groups of rollouts as a run does."""
    run.steps += 1
    line = step_line(run.steps, rollouts=sum(map(len, groups)))
    run.folder.results.add_step(line, [Group(list(each)) for each in groups])
    return run


def episode(task="files", sample=0, reward=0.75, text="It has 3 lines."):
    """A rollout with thinking, a tool call, two turns and two graders."""
    arguments = {"command": "cd src\nwc -l a.py", "timeout": 5}
    call = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "You may use tools."},
        {"role": "user", "content": "How long is a.py?"},
        {"role": "assistant", "content": "<think>I should count.</think>", "tool_calls": [call]},
        {"role": "tool", "name": "shell", "tool_call_id": "1", "content": "3 a.py"},
        {"role": "assistant", "content": text, "reasoning_content": "The tool says 3."},
    ]
    turns = [
        Turn("", 21, "stop", 0, 0.25, [ToolCall("shell", arguments, "1")], info={"exit": 0}),
        Turn(text, 9, "stop", 0),
    ]
    detail = "exact: expected 3; judge: It checked first; then it answered."
    grade = Grade(reward, detail=detail, components={"exact": 1.0, "judge": 0.5})
    tools = [{"type": "function", "function": {"name": "shell"}}]
    return reply(task, reward, sample=sample, messages=messages, turns=turns, grade=grade, tools=tools, advantage=reward - 0.5)  # fmt: skip


def sweep(path, status="succeeded"):
    """Its trial `rate=2` wins. If it is running, it is returned with its third trial, still live."""
    folder, scores = SweepFolder.claim("rates", path), {"rate=1": 10, "rate=2": 36}
    for name, correct in scores.items():
        evaluations = ({"sums": {"math": [n < k for n in range(40)]}} for k in (8, correct))
        graded_run(folder.trial(name).path, *evaluations, settings={"training": {"learning_rate": float(name[-1])}})  # fmt: skip
    live = status == "running" and planned_run(folder.trial("rate=3").path).evaluate(8).train(2)
    trials = [
        {"name": name, "setting": name, "overrides": {"rate": int(name[-1])}, "stopped_at": None, "refusal": None}
        for name in [*scores, *["rate=3", "rate=4"] * bool(live)]
    ]  # fmt: skip
    folder.update(name="rates", status=status, objective={}, trials=trials, proposals=[])
    if not live:
        folder.lock.release()
    return folder, live
