"""Checks that are on their way to the environments' own modules."""

import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.environments.games import GameConfig, SokobanConfig, WordleConfig
from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.environments.synth import SynthConfig, SynthTaskAppConfig
from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.config.issues import Issue
from orchestrator.config.sandbox import IMAGE_KEYS, NEEDS_IMAGES
from orchestrator.errors import InputError

SENT_TO_A_TASK_APP = {
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "max_tokens": "rollout.max_new_tokens",
    "model": "model.base",
    "inference_url": "rollout.endpoint.url",
}


def check_python(self: PythonEnvironmentConfig, context: CheckContext) -> Iterator[Issue]:
    if not self.has_rows and isinstance(self.held_out, float):
        message = (
            "is a share of the rows, but there are none; give a count of seeds, or set `train`"
        )
        yield context.error(".held_out", message, ".train")
    for name in ("task", "seed"):
        if name in self.options:
            yield context.error(f".options.{name}", f"`{name}` is given by the run; remove it")


def check_shell(self: ShellConfig, context: CheckContext) -> Iterator[Issue]:
    for key in ("image", "verifier_image"):
        if getattr(self, key) and context.settings.sandbox.backend not in IMAGE_KEYS:
            yield context.error(f".{key}", NEEDS_IMAGES, "sandbox.backend")


def check_verifiers(self: VerifiersConfig, context: CheckContext) -> Iterator[Issue]:
    if self.held_out and self.eval_arguments:
        message = "has no effect when `eval_arguments` is set; remove one of them"
        yield context.error(".held_out", message, ".eval_arguments")


def check_url(self: RemoteConfig, context: CheckContext) -> Iterator[Issue]:
    if not self.url:
        message = "a launch needs it; set it, or pass --set environment.url=URL"
        yield context.warning(".url", message, blocks_launch=True)


def check_openenv(self: OpenEnvConfig, context: CheckContext) -> Iterator[Issue]:
    is_changed = self.connections != type(self).model_fields["connections"].default
    if is_changed and (self.max_episodes or 0) > self.connections:
        message = "is ignored, since each of `max_episodes` holds a connection; remove one of them"
        yield context.warning(".connections", message, ".max_episodes")


def check_seeds(self: SynthConfig, context: CheckContext) -> Iterator[Issue]:
    for side, tasks in (("train", self.train), ("eval", self.eval)):
        if tasks and tasks.seeds and (tasks.count or tasks.first_seed):
            message = "leaves `first_seed` and `count` without effect; remove it or them"
            yield context.error(f".{side}.seeds", message)


def check_policy_config(self: SynthTaskAppConfig, context: CheckContext) -> Iterator[Issue]:
    for name in self.policy_config:
        if own := SENT_TO_A_TASK_APP.get(name):
            message = f"is replaced by the run's own value; remove it, and set {own}"
            yield context.warning(f".policy_config.{name}", message)


@requires(Access.MACHINE)
def check_app_can_call_back(self: SynthTaskAppConfig, context: CheckContext) -> Iterator[Issue]:
    """A task app calls the model. Only a warning, since any host name might be this machine's."""
    from orchestrator.serving.address import is_loopback

    def is_local(host: str) -> bool:
        return host in ("0.0.0.0", "::") or is_loopback(host)

    endpoint, host = context.settings.rollout.endpoint, self.url and urlsplit(self.url).hostname
    if endpoint.url or not is_local(endpoint.host):
        return
    if host and not is_local(host) and host != socket.gethostname().lower():
        yield context.warning(
            ".url",
            "an app on another machine can't call the model, which listens on loopback; set "
            "rollout.endpoint.host to an address that the app can reach, or for a tunnel set "
            "rollout.endpoint.port and url",
        )


@requires(Access.FILES)
def check_game_setup(self: WordleConfig | SokobanConfig, context: CheckContext) -> Iterator[Issue]:
    from orchestrator.environments.demonstrations import build_game

    files = self.needs.files
    if self.kind == "sokoban" and self.min_solution > self.max_solution:
        message = f"is above `max_solution` ({self.max_solution}); lower it, or raise that"
        yield context.error(".min_solution", message, ".max_solution")
    elif all(map(os.path.isfile, files.values())):  # a missing one is reported elsewhere
        try:
            environment = build_game(self)
            environment.check(environment.train_tasks[0])
        except InputError as error:
            yield context.error(".words" if files else ".", str(error), ".")


def check_game_limits(self: GameConfig, context: CheckContext) -> Iterator[Issue]:
    if context.settings.rollout.max_turns < self.usual_turns:
        message = f"cuts short the {self.usual_turns} turns of `{self.label}`; remove it"
        yield context.warning("rollout.max_turns", message, ".")
    evaluation, count = context.settings.evaluation, self.held_out_count
    if count and evaluation.skip + (evaluation.instances or 0) > count:
        message = f"`{self.label}` holds out only {count} tasks; lower it, or raise `held_out`"
        setting = "instances" if evaluation.instances else "skip"
        yield context.warning(f"evaluation.{setting}", message, ".held_out")


PENDING: list[Any] = [
    (PythonEnvironmentConfig, check_python),
    (ShellConfig, check_shell),
    (VerifiersConfig, check_verifiers),
    (RemoteConfig, check_url),
    (OpenEnvConfig, check_openenv),
    (SynthConfig, check_seeds),
    (SynthTaskAppConfig, check_policy_config),
    (SynthTaskAppConfig, check_app_can_call_back),
    (GameConfig, check_game_setup),
    (GameConfig, check_game_limits),
]
