"""All randomness in a run is derived from names, never from the order things happen in."""

import hashlib
import json


def derive_seed(*names: int | str) -> int:
    """A seed of 53 bits, so that every JSON reader holds it exactly."""
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:8]) >> 11
