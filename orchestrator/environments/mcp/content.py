"""Turns what an MCP server sends into what a model is shown: schemas and results."""

import json
from itertools import count
from typing import Any
from urllib.parse import unquote

from orchestrator.data.messages import Tool
from orchestrator.data.tools import read_schemas
from orchestrator.environments.image_finder import ImageFinder, warn_of_hidden_images
from orchestrator.images.formats import FORMATS
from orchestrator.images.messages import Piece
from orchestrator.plain_data import to_plain_data
from orchestrator.redaction import redact

Json = dict[str, Any]

MAX_RESULT_CHARACTERS = 100_000
MAX_INLINED_VALUES = 10_000
DEFINITIONS = ("$defs", "definitions")
IMAGE_TYPES = {"image/jpg", *(f"image/{name.lower()}" for name in FORMATS)}


def tool_schema(listed: Json, name: str) -> Tool:
    parameters = with_references_inlined(listed["inputSchema"])
    description = listed.get("description") or listed.get("title") or ""
    return read_schemas({"name": name, "description": description, "parameters": parameters})[0]


def with_references_inlined(schema: Json) -> Json:
    """Many chat templates show only a schema's properties, and so not what a `$ref` leads to.

    The schema stays as it is if it is recursive, refers to another file, or would grow too much."""
    values = count()

    def inlined(node: Any, within: tuple[str, ...]) -> Any:
        if next(values) > MAX_INLINED_VALUES:
            raise ValueError("too large")
        if isinstance(node, list):
            return [inlined(each, within) for each in node]
        if not isinstance(node, dict):
            return node
        own = {key: inlined(each, within) for key, each in node.items()}
        if not isinstance(reference := own.get("$ref"), str):
            return own
        if reference in within or not reference.startswith("#/"):
            raise ValueError(reference)
        del own["$ref"]
        return inlined(_pointed_to(schema, reference), (*within, reference)) | own

    try:
        root = {key: each for key, each in schema.items() if key not in DEFINITIONS}
        return dict(to_plain_data(inlined(root, ())))
    except (ValueError, LookupError, TypeError, RecursionError):
        return schema


def _pointed_to(node: Any, reference: str) -> Any:
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key]
    return node


def result_pieces(result: Json, sees_images: bool) -> list[Piece]:
    """Raises `ImageError`. A model that cannot see is told that there is an image."""
    parts = result.get("content", [])
    if not sees_images:
        if any(map(_image_data, parts)):
            warn_of_hidden_images()
        return [result_text(result)]
    finder = ImageFinder()
    texts = [
        finder.added(data) if (data := _image_data(part)) else finder.replaced(_part_text(part))
        for part in parts
    ]
    if _structured(result):
        shown, data = len(finder.found), finder.replaced(result["structuredContent"])
        if not shown or len(finder.found) == shown:  # or it repeats the parts' images
            texts.append(json.dumps(data, ensure_ascii=False))
    pieces = finder.pieces("\n".join(filter(None, texts)))
    return [shortened(each) if isinstance(each, str) else each for each in pieces]


def result_text(result: Json) -> str:
    texts = [*map(_part_text, result.get("content", [])), _structured(result)]
    return shortened("\n".join(filter(None, texts)))


def _structured(result: Json) -> str:
    """Structured content is shown only in place of text, since servers repeat it there."""
    has_text = any(part.get("text") for part in result.get("content", []))
    if has_text or "structuredContent" not in result:
        return ""
    return json.dumps(result["structuredContent"], ensure_ascii=False)


def _image_data(part: Json) -> str | None:
    """The Base64 of an image, or of a resource that is one, in a format that can be read."""
    held = part.get("resource", part)
    is_image = str(held.get("mimeType")).lower() in IMAGE_TYPES
    data = held.get("data") or held.get("blob")
    return f"data:image/png;base64,{data}" if is_image and data else None


def shortened(text: str) -> str:
    if len(text) <= MAX_RESULT_CHARACTERS:
        return text
    start = redact(text[: 2 * MAX_RESULT_CHARACTERS])[:MAX_RESULT_CHARACTERS]
    return f"{start}\n[cut off: the result has {len(text):,} characters]"


def _part_text(part: Json) -> str:
    match part:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": uri}:
            return f"[link to {part.get('name') or 'a resource'}: {uri}]"
    kind = part.get("resource", part).get("mimeType") or "binary"
    return f"[{part['type']} ({kind}), which cannot be shown]"
