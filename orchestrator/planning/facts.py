from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.config.environment import EnvironmentConfig, SynthTaskAppConfig
from orchestrator.config.run import Config
from orchestrator.planning.hardware import Device, named_gpu
from orchestrator.planning.shape import Shape

CHARACTERS_PER_TOKEN = 3.5
TEMPLATE_TOKENS = 32
UNSEEN_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Facts:
    """What a plan needs beyond the config. Any of it may be unknown."""

    shape: Shape | None = None
    context: int | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    """By the key that names them."""
    longest_prompt_characters: int | None = None
    machine: Device | None = None

    def device(self, config: Config) -> Device:
        compute, machine = config.compute, self.machine
        if compute.gpu_type and compute.gpu_count != 0:
            return named_gpu(compute.gpu_type)
        wants_gpu = None if compute.gpu_count is None else compute.gpu_count > 0
        if machine and compute.executor == "local" and wants_gpu in (None, machine.is_gpu):
            return machine
        return Device("GPU" if wants_gpu else "CPU", is_gpu=bool(wants_gpu))

    def prompt_tokens(self, config: Config) -> int:
        """The longest prompt, guessed without a tokenizer."""
        limit = config.rollout.max_prompt_tokens
        if self.longest_prompt_characters is None:
            return limit or UNSEEN_PROMPT_TOKENS
        guess = round(self.longest_prompt_characters / CHARACTERS_PER_TOKEN) + TEMPLATE_TOKENS
        return min(guess, limit or guess)

    def set_sizes(self, config: Config) -> list[tuple[int | None, int, int]]:
        """For each evaluation set: its tasks, its samples of each, and its reply limit."""
        evaluation = config.evaluation
        sets = [
            (self._held_out(number, environment), evaluation)
            for number, environment in enumerate(config.environment)
            if environment.has_tasks
        ]
        named = [
            (self.rows.get(f"{key}.data"), each) for key, each in evaluation.measurements()[1:]
        ]
        return [
            (
                min(filter(None, (tasks, each.instances)), default=None),
                each.samples,
                each.max_new_tokens or config.rollout.max_new_tokens,
            )
            for tasks, each in (*sets, *named)
        ]

    def _held_out(self, number: int, environment: EnvironmentConfig) -> int | None:
        if isinstance(environment, SynthTaskAppConfig):
            return len(environment.eval.seeds or ()) or environment.eval.count
        return self.rows.get(f"environment.{number}.eval")
