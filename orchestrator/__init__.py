"""rlrun: RL post-training of language models from one TOML file."""

import sys
from importlib import import_module


class _BitsandbytesImportHook:
    """On a CPU with AVX-512 BF16, importing bitsandbytes downloads and runs a kernel that rlrun
    never uses, or warns that it cannot. It has no switch for that, so this hides the feature from
    it, just before it looks. The hook itself finds no module."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "bitsandbytes.backends.cpu.ops":
            vars(import_module("bitsandbytes.functional"))["has_avx512bf16"] = lambda: False


# This must come before any module imports peft, which may import bitsandbytes.
sys.meta_path.insert(0, _BitsandbytesImportHook())
