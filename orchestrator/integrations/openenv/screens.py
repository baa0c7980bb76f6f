"""Finds the screens that OpenEnv servers send as lists of numbers, as BrowserGym and Atari do."""

import re
from itertools import chain
from typing import Any

from orchestrator.environments.image_finder import is_grid_of_codes

SCREEN_NAME = re.compile(r"screen|image|pixels|frame|rgb")


def with_screens(observation: dict[str, Any]) -> dict[str, Any]:
    """The observation with a PIL image for each screen."""
    screens = {
        name: screen
        for name, value in observation.items()
        if isinstance(value, list) and SCREEN_NAME.search(name)
        if (screen := _picture(value, observation.get(f"{name}_shape")))
    }
    return observation | screens


def _picture(values: list[Any], shape: Any) -> object:
    """Takes rows of pixels, or else flat values with their shape."""
    import PIL.Image

    try:
        if isinstance(values[0], list):
            shape = len(values), len(values[0]), len(values[0][0])
            values = list(chain.from_iterable(chain.from_iterable(values)))
        (height, width, channels), data = shape, bytes(values)
        is_rgb = channels == 3 and len(data) == height * width * 3
        if is_rgb and not is_grid_of_codes(height, width, max(data)):
            return PIL.Image.frombytes("RGB", (width, height), data)
    except (TypeError, ValueError, LookupError):
        pass
    return None
