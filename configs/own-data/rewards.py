import re


def score(completion: str, task: dict[str, str]) -> float:
    """1 for the city alone, and less for each further word.

    The part credit matters: a model learns only where its tries at a task score differently.
    """
    words = re.findall(r"\w+", completion.casefold())
    return 1 / len(words) if task["city"].casefold() in words else 0.0
