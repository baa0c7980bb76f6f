"""`--set a.b=value`."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import tomli_w

from orchestrator.config.diagnostics import COMMAND_LINE, ConfigError, Diagnostic, Place
from orchestrator.config.files import LimitError, sourced
from orchestrator.config.keys import Parts, descend, join_key, split_key
from orchestrator.config.merging import merge
from orchestrator.config.syntax import parse


class Given(str):
    """An override from a file. Its value needs no parsing, and its paths know their folder."""

    key: str
    value: Any
    place: Place

    def __new__(cls, key: str, value: Any, place: Place) -> Self:
        given = super().__new__(cls, f"{key}={inline(value)}")
        given.key, given.value, given.place = key, value, place
        return given


def inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inline(k)} = {inline(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").removesuffix("\n")


class Override(NamedTuple):
    text: str
    parts: Parts
    value: Any
    written_at: Place | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        """The value is TOML if it reads as TOML, and otherwise text. None removes the key."""
        if isinstance(text, Given):
            return cls(text, split_key(text.key), merge(None, text.value), text.place)
        key, equals, written = text.partition("=")
        override = cls(text, split_key(key), written)
        if not equals or not override.parts:
            override._refuse("write it as section.key=value")
        try:
            text.encode()
        except UnicodeError:
            override._refuse("is not valid text in this terminal's encoding")
        if not written:
            return cls(text, override.parts, None)
        parsed = parse(f"value = {written}")
        is_toml = parsed.document and not parsed.faults and len(parsed.document) == 1
        value = parsed.document["value"] if parsed.document and is_toml else written
        try:
            return cls(text, override.parts, sourced(value, Path.cwd(), override.parts))
        except LimitError as error:
            override._refuse(str(error))

    @property
    def place(self) -> Place:
        return self.written_at or Place(COMMAND_LINE, None, self.text)

    def apply(self, document: dict[str, Any]) -> "Override":
        """Makes tables on the way; a number picks an item of a list. The result has the key as
        the document spells it."""
        parts = self.parts
        if parts[:2] == ("environment", "0") and isinstance(document.get("environment"), dict):
            parts = parts[:1] + parts[2:]
        node: Any = document
        spelled: list[str] = []
        for depth, part in enumerate(parts):
            key: Any = part
            if isinstance(node, list):
                if descend(node, part) is None:
                    self._refuse(
                        f"`{join_key(spelled)}` is a list of {len(node)}; "
                        "pick an item by number, from 0"
                    )
                key = int(part)
            elif not isinstance(node, dict):
                self._refuse(f"`{join_key(spelled)}` is a value, not a table")
            spelled.append(str(key))
            if self.value is None and descend(node, part) is None:
                break
            if depth == len(parts) - 1 and self.value is None:
                del node[key]
            elif depth == len(parts) - 1:
                node[key] = self.value
            else:
                node = node[key] if isinstance(node, list) else node.setdefault(key, {})
        return self._replace(parts=(*spelled, *parts[len(spelled) :]))

    def _refuse(self, message: str) -> NoReturn:
        raise ConfigError([Diagnostic(self.place, join_key(self.parts), message)])
