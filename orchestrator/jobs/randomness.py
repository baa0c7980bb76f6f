import random

import numpy as np
import torch

from orchestrator.seeding import derive_seed


def seed_global_generators(*names: int | str) -> None:
    """For users' code. Seeded anew for each step, they have no state for a checkpoint to keep."""
    seed = derive_seed(*names, "global")
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
