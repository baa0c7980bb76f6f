"""Writes Harbor tasks, and plays them with scripted replies."""

import asyncio

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.harbor.config import HarborConfig
from orchestrator.sandbox.pool import SandboxPool
from tests.configs import write
from tests.environments.shelling import play

LOCAL = SandboxConfig()
SOLVE = "cp number out"
REWARD = "/logs/verifier/reward.txt"
FILES = {
    "task.toml": 'version = "1.0"\n',
    "instruction.md": "Copy the number.\n",
    "environment/Dockerfile": "FROM base\nWORKDIR /app\nCOPY number .\n",
    "environment/number": "42\n",
    "solution/solve.sh": f"#!/bin/bash\n{SOLVE}\n",
    "tests/test.sh": f'#!/bin/bash\n[ "$(cat out)" = 42 ] && r=1 || r=0\necho $r > {REWARD}\n',
}
OLDER = {
    "task.yaml": "instruction: Copy the number.\nmax_agent_timeout_sec: 60\n",
    "Dockerfile": "FROM base\nCOPY . /app\n",
    "docker-compose.yaml": """
        services:
          client:
            build: {dockerfile: Dockerfile}
            image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
            command: [sh, -c, sleep infinity]
            environment: ["TEST_DIR=${T_BENCH_TEST_DIR}", NAME=out]
            volumes: ["${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}"]
    """,
    "number": "42\n",
    "solution.sh": SOLVE,
    "run-tests.sh": '[[ "$(cat $NAME)" = "$(cat $TEST_DIR/expected)" ]]',
    "tests/expected": "42\n",
}


def task_folder(folder, files=None, base=FILES):
    """A file that is given as None is left out."""
    for name, text in (base | (files or {})).items():
        if text is not None:
            write(folder / name, text)
    return folder


def with_environment(folder, scenario, sandbox=LOCAL, **settings):
    async def main():
        pool = SandboxPool(sandbox)
        try:
            environment = HarborConfig(kind="harbor", eval=str(folder), **settings).build(pool)
            await environment.start()
            return await scenario(environment)
        finally:
            await pool.close()

    return asyncio.run(main())


def played(folder, *steps, **settings):
    (rollout,) = with_environment(folder, lambda each: play(each, *steps), **settings)
    return rollout


def check(folder, **settings):
    async def scenario(environment):
        for task in environment.eval_tasks:
            await environment.self_test(task)

    with_environment(folder, scenario, **settings)
