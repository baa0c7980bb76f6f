import re


def score(completion: str, task: dict[str, str]) -> float:
    """1 if the reply ends with the right city. Merely naming it would reward naming them all."""
    words = re.findall(r"\w+", completion.casefold())
    return float(words[-1:] == [task["city"].casefold()])
