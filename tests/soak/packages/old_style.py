"""A game and a tool, for verifiers 0.1."""

import verifiers as vf
from datasets import Dataset


def height(hill: int) -> str:
    """The height of a hill.

    Args:
        hill: Its number.
    """
    return str(7 * hill)


class Insist(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [{"role": "user", "content": "Are you sure?"}]


def correct(completion, answer):
    if answer == "broken":
        raise ValueError("the scorer is broken")
    return float(answer in (completion[-1]["content"] or ""))


def brevity(completion, **_):
    return 1 / (1 + len(completion[-1]["content"] or ""))


def shortest(completions, answers):
    lengths = [len(each[-1]["content"] or "") for each in completions]
    return [float(length == min(lengths)) for length in lengths]


def load_environment(has_tool=False, is_broken=False, compares=False):
    rows = [
        {"question": f"How high is hill {n}?", "answer": "broken" if is_broken else str(7 * n)}
        for n in range(1, 25)
    ]
    settings = {
        "dataset": Dataset.from_list(rows[:20]),
        "eval_dataset": Dataset.from_list(rows[20:]),
        "rubric": vf.Rubric([correct, brevity], weights=[2.0, 0.5]),
    }
    if compares:
        settings["rubric"].add_reward_func(shortest, weight=0.25)
        return vf.SingleTurnEnv(**settings)
    return vf.ToolEnv(tools=[height], **settings) if has_tool else Insist(**settings)
