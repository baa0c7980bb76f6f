from orchestrator.sandbox.protocol import MAX_OUTPUT_BYTES


class Tail:
    """The end of a stream."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self.is_truncated = False

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if len(self._kept) > MAX_OUTPUT_BYTES:
            del self._kept[:-MAX_OUTPUT_BYTES]
            self.is_truncated = True

    def __bytes__(self) -> bytes:
        return bytes(self._kept)
