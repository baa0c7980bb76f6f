"""The files that `rlrun init` writes."""

from pathlib import Path

from orchestrator.bundled import CONFIGS
from orchestrator.errors import InputError, did_you_mean

CONFIG_NAME = "config.toml"


def starters() -> dict[str, dict[str, Path]]:
    """Each example in `configs/`, a file or a folder, as the files to write by name."""
    found = {file.stem: {CONFIG_NAME: file} for file in CONFIGS.glob("*.toml")}
    for config in CONFIGS.glob(f"*/{CONFIG_NAME}"):
        found[config.parent.name] = {f.name: f for f in config.parent.iterdir() if f.is_file()}
    return found


def write_starter(name: str, folder: Path) -> list[Path]:
    available = starters()
    if name not in available:
        raise InputError(f"there is no template `{name}`{did_you_mean(name, available)}")
    sources = {folder / file_name: source for file_name, source in sorted(available[name].items())}
    for target in sources:
        if target.exists():
            raise InputError(f"{target} already exists; move it, or choose another --dir")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for target, source in sources.items():
            target.write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"can't write in {folder}: {error.strerror}") from None
    return list(sources)
