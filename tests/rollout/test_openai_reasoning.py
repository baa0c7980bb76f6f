"""Some endpoints refuse a conversation with tools unless their model's thinking is sent back."""

import pytest

from tests.loopback import Reply
from tests.project import Project
from tests.stages.test_remote_evaluation import KEY, call, completion, endpoint, evaluate, rewards


def said(prompt, turn, field):
    """Every call has the same id, as with some real servers."""
    thought, made = f"{prompt}, turn {turn}", call("c", f'{{"a": {turn}}}')
    if field == "extra_content":
        return {"tool_calls": [made | {field: {"google": {"thought_signature": thought}}}]}
    return {"tool_calls": [made], field: thought if field == "reasoning_content" else [thought]}


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning_details", "extra_content"])
def test_each_turn_goes_back_with_its_own_thinking(tmp_path, monkeypatch, field):
    def answer(request):
        first, *later = request.body["messages"]
        turns, prompt = later[::2], first["content"]
        if any(not said(prompt, n, field).items() <= each.items() for n, each in enumerate(turns)):
            return Reply(400)
        if len(turns) < 2:
            return completion(None, **said(prompt, len(turns), field))
        return completion(prompt[-1])

    monkeypatch.setenv("TEST_KEY", KEY)
    project = Project(tmp_path, "far-away:8b")
    project.reward("return float(completion == task['answer'])")
    (tmp_path / "tools.py").write_text("def double(a: int) -> int:\n    return 2 * a\n")
    with endpoint(answer) as server:
        run = evaluate(project, server, f"environment.tools=['{tmp_path}/tools.py:double']")
    assert rewards(run) == [1.0] * 8
