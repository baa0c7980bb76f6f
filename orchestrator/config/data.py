"""Where rows come from."""

from typing import Annotated

from pydantic import Discriminator, Tag

from orchestrator.config.section import FilePath, Section, Text


class HubData(Section):
    """A data set on the Hugging Face hub."""

    hub: Text
    """Its id, such as `openai/gsm8k`."""
    subset: Text | None = None
    """Its configuration, if it has several."""
    split: Text
    """Such as `train`, or `test[:500]`."""
    revision: Text | None = None
    """A branch, tag or commit."""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.hub, self.subset, self.split)))


DataSource = Annotated[
    Annotated[FilePath, Tag("<file>")] | Annotated[HubData, Tag("<hub>")],
    Discriminator(lambda value: "<hub>" if isinstance(value, dict | HubData) else "<file>"),
]
