import re


def has_answer(completion: str, task: dict) -> bool:
    return bool(re.search(rf"\b{re.escape(task['answer'])}\b", completion, re.IGNORECASE))
