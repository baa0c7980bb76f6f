"""What a model's own forward pass needs beside token ids, when its sequences have images."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

from torch import Tensor

from orchestrator.models.device import upload
from orchestrator.models.text_model import Model
from orchestrator.models.vision.inputs import attends_within_images, place_images
from orchestrator.models.vision.keys import Keys, plain_ids, rope_positions


class PassInputs:
    """The last `count` tokens of each sequence, padded on the left. The earlier ones are cached,
    and the cut may lie within an image."""

    def __init__(self, model: Model, sequences: Sequence[Keys], count: int) -> None:
        self._model, device = model, model.device
        rows = [_last(each, count) for each in sequences]
        self._images = place_images(model, list(chain.from_iterable(rows)))
        self.ids = upload([plain_ids(row) for row in rows], device)
        self.options: dict[str, Tensor] = {}
        """Arguments of the forward pass."""
        if any(positions := [rope_positions(each) for each in sequences]):
            padded = [
                [(0, 0, 0)] * (count - len(keys))
                + (own or [(n, n, n) for n in range(len(keys))])[-count:]
                for own, keys in zip(positions, sequences, strict=True)
            ]
            self.options["position_ids"] = upload(padded, device).permute(2, 0, 1)
        if self._images and attends_within_images(model):
            width = max(map(len, sequences))  # the mask reads those of cached tokens too
            types = [[int(key < 0) for key in _last(each, width)] for each in sequences]
            self.options["token_type_ids"] = upload(types, device)

    def applied(self) -> AbstractContextManager[object]:
        """During the block, the model puts the images' features in place of their placeholders."""
        return self._images.applied(self._model) if self._images else nullcontext()


def _last(keys: Keys, count: int) -> Keys:
    return (0,) * (count - len(keys)) + keys[-count:]
