"""The example configs and templates that ship with rlrun, which `rlrun init` copies."""

from pathlib import Path

from orchestrator.errors import InputError, did_you_mean
from orchestrator.text_files import create_files

_PACKAGE = Path(__file__).parent
# They are inside an installed package, and beside it in a checkout.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
TEMPLATES = _ROOT / "templates"

CONFIG_NAME = "config.toml"
IGNORE_FILE = ".gitignore"
SWEEP_PREFIX = "sweep-"


def starter_files() -> dict[str, dict[Path, Path]]:
    """For each example: the files to write, and the bundled file that each is copied from."""
    found = {file.stem: {Path(CONFIG_NAME): file} for file in CONFIGS.glob("*.toml")}
    for name, files_to_write in found.items():  # a file's data is named after it
        files_to_write |= {Path(data.name): data for data in CONFIGS.glob(f"{name}.*.jsonl")}
    folders = [config.parent for config in CONFIGS.glob(f"*/{CONFIG_NAME}")]
    for folder in (*folders, TEMPLATES / "config-repo"):
        files = (f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
        found[folder.name] = {file.relative_to(folder): file for file in files}
    for file in (TEMPLATES / "sweeps").glob("*.toml.j2"):
        found[SWEEP_PREFIX + file.name.removesuffix(".toml.j2")] = {Path(file.name): file}
    return found


def write_starter(name: str, folder: Path) -> list[Path]:
    available = starter_files()
    if name not in available:
        raise InputError(f"there is no template `{name}`{did_you_mean(name, available)}")
    sources = {folder / path: source for path, source in sorted(available[name].items())}
    try:
        if (folder / IGNORE_FILE).exists():  # most repositories have their own
            sources.pop(folder / IGNORE_FILE, None)
        for target in sources:
            if target.exists():
                raise InputError(f"{target} already exists; move it, or choose another --dir")
        create_files({target: source.read_bytes() for target, source in sources.items()})
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    return list(sources)
