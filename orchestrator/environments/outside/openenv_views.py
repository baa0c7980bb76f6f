"""OpenEnv's observations as text."""

from typing import Any

from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.environments.prompts import row_template
from orchestrator.environments.tools import BadCallError
from orchestrator.errors import InputError, describe
from orchestrator.plain_data import as_text
from orchestrator.records import Message
from orchestrator.tables.columns import list_columns

MCP_OUTAGES = ("transport_error", "timeout")


class Views:
    def __init__(self, config: OpenEnvConfig) -> None:
        sources = {key: getattr(config, key) for key in ("system", "prompt", "observation")}
        self._templates = {key: row_template(text, key) for key, text in sources.items() if text}

    def opening(self, observation: dict[str, Any]) -> list[Message]:
        if "prompt" in self._templates:
            prompt = self._render("prompt", observation)
        elif "observation" in self._templates or observation.keys() - {"metadata"}:
            prompt = self.text(observation)
        else:  # as with MCP tools, where only the metadata can hold the task
            prompt = as_text(observation.get("metadata", {}))
        messages = [{"role": "user", "content": prompt}]
        if "system" in self._templates:
            messages.insert(0, {"role": "system", "content": self._render("system", observation)})
        return messages

    def text(self, observation: dict[str, Any]) -> str:
        """Without the metadata, where servers keep what the model must not see."""
        if "observation" in self._templates:
            return self._render("observation", observation)
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        match list(shown.values()):
            case [str(text)]:
                return text
        return as_text(shown)

    def tool_result(self, observation: dict[str, Any]) -> str:
        match observation:
            case {"error": {"error_type": kind}} if kind in MCP_OUTAGES:
                raise ConnectionError(f"the server could not run its tool: {kind}")
            case {"error": {"message": message}}:
                raise BadCallError(message)
            case _ if "observation" in self._templates:
                return self.text(observation)
            case {"result": {"content": [*parts]}} if all(isinstance(p, dict) for p in parts):
                return "\n".join(as_text(part.get("text", "[not text]")) for part in parts)
            case {"result": result}:
                return as_text(result)
        return self.text(observation)

    def _render(self, key: str, observation: dict[str, Any]) -> str:
        try:
            return self._templates[key].render(observation)
        except Exception as error:
            has = f"the observation has {list_columns(observation)}"
            raise InputError(f"can't fill in `{key}`: {describe(error)}; {has}") from None
