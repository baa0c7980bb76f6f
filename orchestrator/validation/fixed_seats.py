"""Tries what plays each fixed seat, before any weights load."""

from itertools import chain

from orchestrator.config.seats import FixedSeat
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.inference.engine import SamplingParams
from orchestrator.openai_api.client import GREETING_TOKENS
from orchestrator.rollout.fixed_seats import system_message
from orchestrator.stages.resources import Resources


async def try_fixed_seat(
    key: str, config: FixedSeat, environment: Environment, resources: Resources
) -> None:
    """Raises `InputError` if it could not play."""
    sides = (environment.train_tasks, environment.eval_tasks) if config.system else ()
    try:
        for task in chain(*(own[:1] if isinstance(own, SeedList) else own for own in sides)):
            beat()
            system_message(config, task)
        if config.function:
            resources.fixed_players.function(config.function)
        elif endpoint := resources.fixed_players.endpoint(config):
            await endpoint.check(SamplingParams(GREETING_TOKENS, config.temperature))
        elif config.model:
            from orchestrator.models.source import ModelSource

            source = ModelSource(config.model, config.revision)
            source.causal_config()
            source.tokenizer()
    except InputError as error:
        raise InputError(f"{resources.resolved.written_key(key)}: {error}") from None
