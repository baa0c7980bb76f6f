from orchestrator.errors import GraderError
from orchestrator.grading.protocol import Grader
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.pool import Sandboxes

# The checker's own, and those of most solutions.
USUAL_IMPORTS = (
    "__future__",
    "collections.abc",
    "contextlib",
    "copy",
    "json",
    "math",
    "random",
    "string",
    "typing",
)


class SandboxedGrader(Grader):
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        sandboxes.expect_imports(USUAL_IMPORTS)

    async def start(self) -> None:
        await self._sandboxes.start()

    async def _try_reference(self, task: Task, reference: str | None) -> None:
        if reference:
            grade = await self.grade(task, Attempt(fenced(reference)))
            if grade.reward != 1:
                raise GraderError(
                    f"the reference solution of task `{task.id}` fails ({grade.detail}); "
                    "mend the row, or remove it"
                )
        if (await self.grade(task, Attempt("pass"))).reward == 1:
            raise GraderError(f"code that does nothing passes task `{task.id}`; add a test")


def fenced(code: str) -> str:
    fence = "`" * 10
    return f"{fence}python\n{code}\n{fence}"
