"""Downloads the files that a model on the hub needs, or finds them in the cache."""

from pathlib import Path

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
REQUIRED_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja",
)  # fmt: skip
"""A model cannot do without these, if its repository has them."""
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
OTHER_FORMATS = ["*/*", "consolidated*"]


def download_snapshot(name: str, revision: str | None, weights: str) -> Path:
    """Returns the model's folder, with the weights that match this pattern, if it has any."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fetch(*patterns: str) -> Path:
        wanted = [*patterns, weights, f"{weights}.index.json"]
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=OTHER_FORMATS
            )
        )

    try:
        return fetch(*SMALL_FILES)
    except LocalEntryNotFoundError:
        # Offline, the library refuses a cache that lacks any file that matches. One that
        # `from_pretrained` has filled lacks those that it never reads, such as `LICENSE.txt`.
        return fetch(*REQUIRED_FILES)
