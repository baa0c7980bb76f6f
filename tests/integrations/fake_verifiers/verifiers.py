"""As much of verifiers 0.1 as the worker uses. It starts in no time, unlike the real one."""

import importlib
from types import SimpleNamespace

import openai

types = SimpleNamespace(RolloutOutput=dict)


def load_environment(module, **arguments):
    return importlib.import_module(module).load_environment(**arguments)


class Rubric:
    def __init__(self, weights):
        self._weights = weights

    def _get_reward_funcs(self):
        return list(self._weights)

    def _get_reward_weights(self):
        return list(self._weights.values())

    def _is_group_func(self, func):
        return False

    async def _call_individual_reward_func(self, func, state):
        try:
            return await func(**state)
        except Exception:
            return 0.0


class Environment:
    """Answers each reply with "again", until the model's turns run out."""

    def __init__(self, rubric, train, held_out=None):
        self.rubric = rubric
        self.build_dataset, self.build_eval_dataset = lambda: train, lambda: held_out

    async def run_rollout(self, task, client, model, sampling):
        messages = [{"role": "user", "content": task["question"]}]
        try:
            while True:
                response = await client.chat.completions.create(model=model, messages=messages)
                messages += [
                    response["choices"][0]["message"],
                    {"role": "user", "content": "again"},
                ]
        except openai.BadRequestError as error:
            if "maximum context length is" not in error.response.text:
                raise
            state = {"reply": messages[-2]["content"] or ""}
        except OSError as error:
            return {"error": {"error_chain_repr": repr(error)}, "reward": 0.0}
        weights = self.rubric._weights
        scores = {f: await self.rubric._call_individual_reward_func(f, state) for f in weights}
        metrics = {f.__name__: score for f, score in scores.items()}
        return {"reward": sum(weights[f] * scores[f] for f in weights), "metrics": metrics}
