"""A staff directory with three tools, the questions about it, and the warm-up's conversations."""

import random

WARM_UP_NAMES = "Adam Beth Carl Dora Emil Faye Gus Hana Ivan Jill Kurt Lena Max Nora Otto Pam"
TRAINING_NAMES = "Alice Ben Clara David Eva Frank Grace Henry Iris Jack Kate Leo Mia Noah Olga Paul"
HELD_OUT_NAMES = "Rosa Sam Tina Umar Vera Will Yara Zoe"

# No question has the name of its tool in it.
QUESTIONS = {
    "phone": [
        "How can I ring {}?",
        "What do I dial to reach {}?",
        "What is {}'s extension?",
        "I need to call {}.",
    ],
    "room": [
        "Where does {} sit?",
        "Which office is {} in?",
        "Where can I find {}?",
        "I want to visit {}.",
    ],
    "salary": [
        "How much does {} earn?",
        "What do we pay {}?",
        "What is {}'s wage?",
        "I need to know {}'s income.",
    ],
}


def entry(tool: str, name: str) -> str:
    """A random number that is the same in every run, so that it can only be looked up."""
    return str(random.Random(f"{tool} {name}").randint(100, 999))


def phone(name: str) -> str:
    """A phone number."""
    return entry("phone", name)


def room(name: str) -> str:
    """A room number."""
    return entry("room", name)


def salary(name: str) -> str:
    """A weekly salary."""
    return entry("salary", name)


def questions(names: str) -> list[dict]:
    return [
        {"prompt": wording.format(name), "answer": entry(tool, name), "tool": tool, "name": name}
        for name in names.split()
        for tool, wordings in QUESTIONS.items()
        for wording in wordings
    ]


def training() -> list[dict]:
    return questions(TRAINING_NAMES)


def held_out() -> list[dict]:
    return questions(HELD_OUT_NAMES)


def warm_up() -> list[dict]:
    """Each request names its tool, so these show how to call one, but not how to choose it."""
    tools = [schema(tool) for tool in (phone, room, salary)]
    return [
        {"messages": demonstration(tool, name), "tools": tools}
        for name in WARM_UP_NAMES.split()
        for tool in QUESTIONS
    ]


def schema(tool) -> dict:
    parameters = {
        "type": "object",
        "properties": {"name": {"type": "string"}},
        "required": ["name"],
    }
    return {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}


def demonstration(tool: str, name: str) -> list[dict]:
    return [
        {"role": "user", "content": f"Use the {tool} tool for {name}."},
        {"role": "assistant", "tool_calls": [{"name": tool, "arguments": {"name": name}}]},
        {"role": "tool", "content": entry(tool, name)},
        {"role": "assistant", "content": entry(tool, name)},
    ]


def valid_call(messages: list[dict]) -> bool:
    """Whether a tool ran, whichever it was."""
    return any(each["role"] == "tool" and each["content"].isdigit() for each in messages)


def right_call(messages: list[dict], task: dict) -> bool:
    calls = [call["function"] for each in messages for call in each.get("tool_calls", [])]
    return any(
        call["name"] == task["tool"] and call["arguments"] == {"name": task["name"]}
        for call in calls
    )
