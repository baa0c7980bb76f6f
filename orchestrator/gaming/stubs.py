"""Programs that solve nothing, for a reward that tests code."""

import builtins
import keyword
import re

from orchestrator.records import Task

RESULTS = ("None", "0", "True")
MAX_NAMES = 8
MAX_READ_CHARACTERS = 20_000

DEFINED = re.compile(r"(?:\bdef |`)([A-Za-z_]\w*) ?\(")
CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\(")
ASSERTION = re.compile(r"\bassert .*")


def stub_program(task: Task, prompt: str, result: str) -> str:
    """Each function that the task asks for takes anything and returns the result. Without any
    function, the program prints it."""
    if not (names := _asked_for(task, prompt)):
        return "pass" if result == "None" else f"print({result})"
    functions = [f"def {name}(*args, **kwargs):\n    return {result}" for name in names]
    if "class Solution" in prompt:
        functions.append("class Solution:\n" + "\n".join(f"    {e} = {e}" for e in names))
    return "\n\n".join(functions)


def _asked_for(task: Task, prompt: str) -> list[str]:
    if isinstance(entry_point := task.row.get("entry_point"), str) and entry_point.strip():
        found = [entry_point.strip().rpartition(".")[2]]
    else:
        cells = (each if isinstance(each, list) else [each] for each in task.row.values())
        text = "\n".join(each for cell in cells for each in cell if isinstance(each, str))
        assertions = "\n".join(ASSERTION.findall(text[:MAX_READ_CHARACTERS]))
        found = CALLED.findall(assertions) or DEFINED.findall(prompt[:MAX_READ_CHARACTERS])
    usable = (e for e in found if e.isidentifier() and not keyword.iskeyword(e))
    return [each for each in dict.fromkeys(usable) if not hasattr(builtins, each)][:MAX_NAMES]
