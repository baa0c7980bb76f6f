"""All randomness in a run is derived from names, never from the order in which things happen."""

import hashlib
import json
import random


def derive_seed(*names: int | str) -> int:
    """Hashes the names into a seed of 53 bits, which every JSON reader holds exactly."""
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:8]) >> 11


def seed_global_generators(*names: int | str) -> None:
    """Seeds Python's, NumPy's and torch's generators, for users' code. They are seeded anew for
    each step, so a checkpoint need not save their state."""
    import numpy as np  # here, because the light install has neither
    import torch

    seed = derive_seed(*names, "global")
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
