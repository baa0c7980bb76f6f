from orchestrator.errors import GraderError
from orchestrator.grading.protocol import Grader
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.pool import Sandboxes

# The checker's own, and those of most solutions.
USUAL_IMPORTS = (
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
            fence = "`" * 10
            grade = await self.grade(task, Attempt(f"{fence}python\n{reference}\n{fence}"))
            if grade.reward != 1:
                raise GraderError(
                    f"the reference solution of task `{task.id}` fails ({grade.detail}); "
                    "mend the row, or remove it"
                )
        if (await self.grade(task, Attempt(""))).reward == 1:
            raise GraderError(f"an empty reply passes task `{task.id}`; give it a real test")
