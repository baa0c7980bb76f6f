"""All randomness in a run is derived from names, never from the order in which things happen."""

import hashlib
import json


def derive_seed(*names: int | str) -> int:
    """Hashes the names into a seed of 53 bits, which every JSON reader holds exactly."""
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:8]) >> 11
