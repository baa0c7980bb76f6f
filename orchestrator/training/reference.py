import copy
from collections.abc import Iterator
from contextlib import contextmanager

from peft import PeftModel

from orchestrator.models.loading import Model, trained_weights


class Reference:
    """The policy as the stage found it: a frozen copy or, with LoRA, a copy of the adapter alone,
    which an earlier stage may have trained."""

    def __init__(self, model: Model) -> None:
        is_adapted = isinstance(model, PeftModel)
        self._model = model if is_adapted else copy.deepcopy(model).requires_grad_(False)
        self._adapter = {p: p.detach().clone() for p in trained_weights(self._model).values()}

    @contextmanager
    def model(self) -> Iterator[Model]:
        self._swap_adapter()
        try:
            yield self._model
        finally:
            self._swap_adapter()

    def _swap_adapter(self) -> None:
        for parameter, other in self._adapter.items():
            parameter.data, self._adapter[parameter] = other, parameter.data
