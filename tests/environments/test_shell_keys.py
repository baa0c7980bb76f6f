"""Settings of shell tasks, for all rows at once, and of the images that they run in."""

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox import pool as pool_module
from orchestrator.sandbox.subprocess import SubprocessBackend
from tests.configs import write
from tests.environments.shelling import SOLVE, environment_of, play
from tests.sandbox.driving import with_pool

BARE = {"outputs": None, "verify": None}
CHECKED = {"outputs": ["out"], "verify": "grep 42 out"}


def grade(folder, *steps, **settings):
    def scenario(pool):
        return play(environment_of(pool, folder, BARE, **CHECKED | settings), *steps)

    return with_pool(SandboxConfig(), scenario)[0].grade


def test_setup_outputs_and_verify(tmp_path):
    assert grade(tmp_path, setup=SOLVE).reward == 1
    assert grade(tmp_path, setup=SOLVE, outputs=[]).reward == 0


def test_a_setup_past_its_own_limit_is_no_reward(tmp_path):
    assert grade(tmp_path, setup="sleep 5", setup_timeout_s=0.1).reward is None


def test_a_command_or_a_check_past_its_own_limit_has_failed(tmp_path):
    assert grade(tmp_path, f"sleep 5; {SOLVE}", timeout_s=0.1).reward == 0
    assert grade(tmp_path, verify="sleep 5", verify_timeout_s=0.1).reward == 0


def test_preflight_tries_the_solution(tmp_path):
    def scenario(pool):
        environment = environment_of(pool, tmp_path, solution="echo 41 > out")
        return environment.rehearse(environment.eval_tasks[0])

    with pytest.raises(InputError, match="`solution` fails"):
        with_pool(SandboxConfig(), scenario)


@pytest.mark.parametrize(
    ("settings", "images"),
    [({}, ["usual", "usual"]), ({"image": "a"}, ["a", "a"]), ({"verifier_image": "b"}, ["usual", "b"])],
)  # fmt: skip
def test_task_and_verifier_each_get_their_image(tmp_path, monkeypatch, settings, images):
    opened = []

    class StandIn(SubprocessBackend):
        async def start(self):
            await super().start()
            opened.clear()  # it tries a sandbox of its own

        async def open(self):
            opened.append(self._config.image)
            return await super().open()

    async def scenario(pool):
        environment = environment_of(pool, tmp_path, **settings)
        await environment.start()
        await play(environment)

    monkeypatch.setattr(pool_module, "build_sandbox_backend", lambda config, _: StandIn(config))
    with_pool(SandboxConfig(backend="container", image="usual"), scenario)
    assert opened == images


@pytest.mark.parametrize("runtime", ["podman", "docker"])
def test_the_runtime_that_is_named_is_asked_for_the_image(tmp_path, monkeypatch, runtime):
    for name in ("podman", "docker"):
        script = f'#!/bin/sh\n[ "$1" = image ] || exit 0\necho "{name} lacks $4" >&2; exit 1'
        write(tmp_path / name, script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = SandboxConfig(backend="container", runtime=runtime, image="mine")
    with pytest.raises(InputError, match=f"{runtime} lacks mine"):
        with_pool(config, lambda pool: pool.start())
