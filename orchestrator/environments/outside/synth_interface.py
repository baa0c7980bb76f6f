"""What the model sees of a hosted environment, and what it may ask of it."""

from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from orchestrator.config.environments.synth import SynthEnvConfig
from orchestrator.environments.outside import crafter
from orchestrator.environments.prompts import row_template
from orchestrator.environments.protocol import Opening
from orchestrator.errors import InputError, describe, did_you_mean
from orchestrator.plain_data import as_text, plain
from orchestrator.records import ToolCall

MAX_FIELD_CHARACTERS = 2000


class Interface:
    def __init__(self, config: SynthEnvConfig, redact: Callable[[str], str]) -> None:
        self._config, self._redact = config, redact
        source, tools = config.observation, config.tools or crafter.TOOLS
        self._template = row_template(source, "observation") if source else None
        self._schemas = [{"type": "function", "function": tool.model_dump()} for tool in tools]
        # With an empty registry, no `$ref` is fetched.
        self._validators = {
            tool.name: Draft202012Validator(tool.parameters, registry=Registry()) for tool in tools
        }
        self.reminder = f"Error: the reply calls no tool; call {' or '.join(self._validators)}"

    def opening(self, observation: dict[str, Any]) -> Opening:
        system = self._config.system or (crafter.RULES if self._config.is_crafter else None)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": self.text(observation)})
        return Opening(messages, self._schemas)

    def text(self, observation: dict[str, Any]) -> str:
        return self._redact(as_text(self._written(observation)))

    def notes(self, info: Any) -> Any:
        """A step's `info`, fit to be saved."""
        match info := plain(info):
            case dict():
                kept = {key: each for key, each in info.items() if not _is_bulk(key, each)}
                return {self._redact(key): self.notes(each) for key, each in kept.items()}
            case list():
                return [self.notes(each) for each in info]
        return self._redact(info) if isinstance(info, str) else info

    def fault(self, call: ToolCall) -> str:
        """Why it is not to be sent. The service would take it for a move that does nothing."""
        if call.fault:
            return call.fault
        if call.name not in self._validators:
            return f"there is no tool `{call.name:.80}`{did_you_mean(call.name, self._validators)}"
        error = best_match(self._validators[call.name].iter_errors(call.arguments))
        return f"{error.message:.500}" if error else ""

    def _written(self, observation: dict[str, Any]) -> str:
        if self._template:
            try:
                return self._template.render(observation)
            except Exception as error:
                fault = f"{describe(error)}; the fields are {', '.join(observation)}"
                raise InputError(
                    f"can't fill in `observation`: {self._redact(fault):.800}"
                ) from None
        if self._config.is_crafter and (view := crafter.view(observation)):
            return view
        if isinstance(text := observation.get("text"), str):
            return text
        shown = (item for item in observation.items() if not _is_bulk(*item))
        return "\n".join(f"{key}: {as_text(value)}" for key, value in shown if value is not None)


def _is_bulk(key: str, value: Any) -> bool:
    is_map = isinstance(value, list | dict) and len(as_text(value)) > MAX_FIELD_CHARACTERS
    return is_map or "image" in key.lower()
