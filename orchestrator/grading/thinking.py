OPEN, CLOSE = "<think>", "</think>"


def after_thinking(completion: str) -> str:
    """The part of a reply that counts as its answer: nothing, if the thinking never ends."""
    reply = completion.rpartition(CLOSE)[2]
    return "" if OPEN in reply else reply
