"""Runs episodes on synth-ai's hosted environment service, one step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from orchestrator.data.row_templates import row_template
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.image_finder import ImageFinder, stands_for_image
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS, call_error
from orchestrator.errors import InputError, describe_error
from orchestrator.images.messages import Piece, with_pieces
from orchestrator.integrations.remote import ServiceReply, is_transient
from orchestrator.integrations.synth.hosted_episode import HostedEpisode, HostedService
from orchestrator.integrations.synth.protocol import (
    HELD_OUT_SPLIT,
    TRAIN_SPLIT,
    Description,
    described,
)
from orchestrator.integrations.synth.seeds import Seeds, held_out_seeds, training_seeds
from orchestrator.integrations.synth.served_session import ServedSession
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Grade, Message, Task, ToolCall, Turn
from orchestrator.runtime.concurrency import clean_up
from orchestrator.runtime.http import HttpError

MAX_FIELD_CHARACTERS = 2000


class SynthFormatter:
    """Turns observations into messages, and validates the model's tool calls."""

    def __init__(
        self,
        system: str | None,
        template: str | None,
        tools: list[dict[str, Any]],
        default_view: Callable[[dict[str, Any]], str | None] | None,
        redact: Callable[[str], str],
        adds_images: bool = False,
        shows_text: bool = True,
    ) -> None:
        self._adds_images, self._shows_text = adds_images, shows_text
        self._system, self._default_view, self._redact = system, default_view, redact
        self._template = row_template(template, "observation") if template else None
        self._schemas = [{"type": "function", "function": tool} for tool in tools]
        # With an empty registry, no `$ref` is fetched.
        self._validators = {
            tool["name"]: Draft202012Validator(tool["parameters"], registry=Registry())
            for tool in tools
        }
        self.reminder = f"Error: the reply calls no tool; call {' or '.join(self._validators)}"

    def initial_observation(self, observation: dict[str, Any]) -> InitialObservation:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        prompt = with_pieces({"role": "user"}, self.pieces(observation))
        if self._adds_images and "images" not in prompt:
            fields = self._redact(", ".join(observation))
            raise InputError(
                f"the first observation has no image, only {fields:.800}; remove `use_vision` and "
                "`image_only_mode`"
            )
        return InitialObservation([*messages, prompt], self._schemas)

    def pieces(self, observation: dict[str, Any]) -> list[Piece]:
        """An observation has the same image in several fields, and it is shown once."""
        finder = ImageFinder()
        fields = {name: finder.replaced(each) for name, each in observation.items()}
        text = self._redact(to_text(self._render(fields)))
        pieces = finder.pieces(text) if self._template else finder.shown(text, sees_images=None)
        if not (self._adds_images and finder.found):
            return pieces
        images = dict.fromkeys(finder.pieces("".join(map(finder.added, [*finder.found]))))
        kept = pieces if self._shows_text else []
        return [*kept, *(each for each in images if each not in kept)]

    def clean_info(self, info: Any) -> Any:
        """A step's `info`, redacted and without large fields, for saving."""
        match info := to_plain_data(info):
            case dict():
                kept = {key: each for key, each in info.items() if not _is_too_large(key, each)}
                return {self._redact(key): self.clean_info(each) for key, each in kept.items()}
            case list():
                return [self.clean_info(each) for each in info]
        return self._redact(info) if isinstance(info, str) else info

    def call_error(self, call: ToolCall) -> str:
        """Why the call is invalid, if it is. The service would treat it as a no-op."""
        if mistake := call_error(call, self._validators):
            return mistake
        error = best_match(self._validators[call.name].iter_errors(call.arguments))
        return f"{error.message:.500}" if error else ""

    def _render(self, observation: dict[str, Any]) -> str:
        if self._template:
            try:
                return self._template.render(observation)
            except Exception as error:
                reason = f"{describe_error(error)}; the fields are {', '.join(observation)}"
                raise InputError(
                    f"cannot fill in `observation`: {self._redact(reason):.800}"
                ) from None
        if self._default_view and (view := self._default_view(observation)):
            return view
        if isinstance(text := observation.get("text"), str):
            return text
        shown = (
            (key, value)
            for key, value in observation.items()
            if not (_is_too_large(key, value) or stands_for_image(value))
        )
        return "\n".join(f"{key}: {to_text(value)}" for key, value in shown if value is not None)


def _is_too_large(key: str, value: Any) -> bool:
    is_map = isinstance(value, list | dict) and len(to_text(value)) > MAX_FIELD_CHARACTERS
    return is_map or "image" in key.lower()


class ServiceInfo(ServiceReply):
    environments: dict[str, Description] | None = None
    """Only `rlrun serve-env` lists them."""


class SynthEnvironment(Environment):
    tasks_to_check = 1

    def __init__(
        self,
        name: str,
        train: Seeds | None,
        held_out: Seeds,
        capacity: int | None,
        host: HostedService,
        formatter: SynthFormatter | None,
    ) -> None:
        """Without a `formatter`, the service must write the conversation."""
        self.name, self._train, self._held_out = name, train, held_out
        self.capacity, self._host, self._formatter = capacity, host, formatter
        self._service, self._is_started = host.service, False
        self._initial: dict[str, InitialObservation] = {}
        seeds = held_out_seeds(name, held_out, size=None, is_shared=True)
        self.eval_tasks = SeedList(seeds)
        self.train_tasks = SeedList(training_seeds(name, train, None, seeds) if train else [])

    async def start(self) -> None:
        await self._service.start()
        if self._is_started:
            return
        if description := await self._description():
            self._take_splits(description)
        elif not self._formatter:
            raise InputError(
                f"only Crafter's tools are built in, and {self._service.url} is not `rlrun "
                f"serve-env`; describe those of `{self._host.env_name}` in [[environment.tools]]"
            )
        self._is_started = True

    async def _description(self) -> Description | None:
        try:
            info = await self._service.call("/info", None, ServiceInfo, is_transient)
        except HttpError as error:
            if is_transient(error) and error.kind != "malformed":
                raise InputError(str(error)) from None
            return None
        return described(self._service.url, self._host.env_name, info.environments)

    def _take_splits(self, description: Description) -> None:
        """The service's seeds repeat its tasks, so only its own split holds any out."""
        host, limit = self._host, description.max_episodes
        if "split" in host.env_config:
            raise InputError("environment.env_config.split: the run chooses the split; remove it")
        host.description, self.capacity = description, min(self.capacity or limit, limit)
        host.step_options = {} if self._formatter else {"failure_in_info": True}

        def size(split: str) -> int:
            if not (count := description.sizes.get(split)):
                raise InputError(f"{self._service.url} has no `{split}` tasks of {host.env_name}")
            return count

        def tasks(seeds: Sequence[int], split: str) -> SeedList:
            """Samples derive from a task's id, so the local one gives the local run's samples."""
            return SeedList(seeds, description.id_prefixes.get(split, split), {"split": split})

        seeds = held_out_seeds(self.name, self._held_out, size(HELD_OUT_SPLIT), is_shared=False)
        self.eval_tasks = tasks(seeds, HELD_OUT_SPLIT)
        seeds = []
        if self._train and TRAIN_SPLIT in description.sizes:
            seeds = training_seeds(self.name, self._train, size(TRAIN_SPLIT), held_out=())
        self.train_tasks = tasks(seeds, TRAIN_SPLIT)

    async def self_test(self, task: Task) -> None:
        session = self.open(task, group_seed=0, seed=0)
        try:
            self._initial[task.id] = await session.prepare()
        except HttpError as error:
            fix = f"check that it has the `env_name` {self._host.env_name}, and `env_config`"
            raise InputError(f"{error}; {fix}") from None
        finally:
            await clean_up(session.close(), "a session")

    def check_task(self, task: Task) -> InitialObservation | None:
        return self._initial.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        config = {}
        if self._host.description:
            config = {"split": task.row["split"], "group_seed": group_seed, "episode_seed": seed}
        episode = HostedEpisode(self._host, task.row["seed"], config)
        return SynthSession(episode, self._formatter) if self._formatter else ServedSession(episode)

    async def close(self) -> None:
        await self._service.close()


class SynthSession(Session):
    def __init__(self, episode: HostedEpisode, formatter: SynthFormatter) -> None:
        self._episode, self._formatter = episode, formatter

    async def prepare(self) -> InitialObservation:
        await self._episode.create()
        return self._formatter.initial_observation(self._episode.state.observation)

    async def advance(self, turn: Turn) -> StepResult:
        if not turn.tool_calls:
            reminder = {"role": "user", "content": self._formatter.reminder}
            return StepResult([reminder], done=False, info={"tool_errors": 1})
        results, reward, is_over, errors = [], 0.0, False, 0
        infos: list[Any] = []
        for number, call in enumerate(turn.tool_calls):
            if is_over:
                results.append(call.result("The episode is over."))
            elif (
                error := TOO_MANY_CALLS if number >= MAX_CALLS else self._formatter.call_error(call)
            ):
                results.append(call.result(f"Error: {error}"))
                errors += 1
            else:
                reply = await self._episode.step({"tool": call.name, "args": call.arguments})
                shown = self._formatter.pieces(reply.observation)
                results.append(with_pieces(call.result(""), shown))
                infos.append(self._formatter.clean_info(reply.info))
                reward, is_over = reward + (reply.reward or 0.0), reply.is_over
        return StepResult(results, reward, is_over, info={"tool_errors": errors, "steps": infos})

    async def grade(self, messages: list[Message]) -> Grade:
        return Grade(await self._episode.end())

    async def snapshot(self) -> bytes:
        return await self._episode.snapshot()

    async def restore(self, snapshot: bytes) -> None:
        await self._episode.restore(snapshot)

    async def close(self) -> None:
        await self._episode.close()
