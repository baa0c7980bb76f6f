"""The keys of `task.toml` and of Terminal-Bench's `task.yaml` that decide how a task runs.

Other keys are passed over, as Harbor passes over those that it does not know."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}


def _no_parent(path: str) -> str:
    if ".." in PurePosixPath(path).parts:
        raise ValueError("must not contain `..`")
    return path


NetworkMode = Literal["public", "no-network", "allowlist"]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
SandboxPath = Annotated[Text, AfterValidator(_no_parent)]
Variables = dict[Annotated[str, Field(pattern=r"^[^\x00=]+$")], Text]


class Table(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


class EnvironmentTable(Table):
    docker_image: Text | None = None
    build_timeout_sec: PositiveFloat | None = None
    workdir: SandboxPath | None = None
    env: Variables = {}
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    network_mode: NetworkMode = "public"
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[Any] = []
    healthcheck: Any = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        older: dict[str, Any] = {}
        if table.get("allow_internet") is False:
            older["network_mode"] = "no-network"
        for key in ("memory", "storage"):
            if isinstance(size := table.get(key), str):
                size = size.strip().upper()
                try:
                    older[f"{key}_mb"] = int(float(size[:-1]) * MEGABYTES[size[-1:]])
                except (KeyError, ValueError, OverflowError):
                    raise ValueError(f'`{key}` must be a size such as "2G" or "512M"') from None
        return older | table


class AgentTable(Table):
    timeout_sec: PositiveFloat | None = None
    user: Text | None = None
    network_mode: NetworkMode | None = None


class CollectTable(Table):
    command: Text
    service: str = "main"
    timeout_sec: PositiveFloat = 60.0
    user: Text | None = None


class VerifierTable(Table):
    timeout_sec: PositiveFloat = 600.0
    user: Text | None = None
    network_mode: NetworkMode | None = None
    env: Variables = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = []


class SolutionTable(Table):
    env: Variables = {}


class ArtifactTable(Table):
    source: SandboxPath
    exclude: list[str] = []
    service: str = "main"


def _as_artifact(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


class TaskToml(Table):
    metadata: dict[str, Any] = {}
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    artifacts: list[Annotated[ArtifactTable, BeforeValidator(_as_artifact)]] = []
    steps: list[Any] = []


class TaskYaml(Table):
    instruction: str
    difficulty: str | None = None
    category: str | None = None
    tags: list[str] | None = None
    max_agent_timeout_sec: PositiveFloat = 360.0
    max_test_timeout_sec: PositiveFloat = 60.0

    def as_toml(self) -> TaskToml:
        return TaskToml(
            metadata=self.model_dump(include={"difficulty", "category", "tags"}),
            environment=EnvironmentTable(env={"TEST_DIR": "/tests"}),
            agent=AgentTable(timeout_sec=self.max_agent_timeout_sec),
            verifier=VerifierTable(timeout_sec=self.max_test_timeout_sec),
        )
