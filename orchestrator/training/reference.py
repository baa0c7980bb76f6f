import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from peft import PeftModel

from orchestrator.models.loading import Model


class Reference:
    """The policy as it was before training: a frozen copy or, with LoRA, the adapter off."""

    def __init__(self, model: Model) -> None:
        is_adapted = isinstance(model, PeftModel)
        self._model = model if is_adapted else copy.deepcopy(model).requires_grad_(False)

    @contextmanager
    def model(self) -> Iterator[Model]:
        model = self._model
        with model.disable_adapter() if isinstance(model, PeftModel) else nullcontext():
            yield model
