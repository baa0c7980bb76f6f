"""As much of verifiers 0.1 as the worker uses. It starts in no time, unlike the real one."""

import importlib
import inspect
from types import SimpleNamespace

import openai

types = SimpleNamespace(RolloutOutput=dict)


def load_environment(module, **arguments):
    return importlib.import_module(module).load_environment(**arguments)


class Rubric:
    def __init__(self, weights):
        self.funcs, self.weights = list(weights), list(weights.values())

    def _get_reward_funcs(self):
        return self.funcs

    def _get_reward_weights(self):
        return self.weights

    def _is_group_func(self, func):
        return "states" in inspect.signature(func).parameters

    async def _call_individual_reward_func(self, func, state):
        try:
            return await func(reply=state["reply"])
        except Exception:
            return 0.0

    async def _call_group_reward_func(self, func, states):
        try:
            return await func(states=states)
        except Exception:
            return [0.0] * len(states)

    async def dummy_score_rollout(self, state):
        state.update(reward=0.0, metrics={})

    async def score_rollout(self, state):
        assert self.funcs
        assert not any(map(self._is_group_func, self.funcs))
        scores = {f.__name__: await self._call_individual_reward_func(f, state) for f in self.funcs}
        terms = (w * score for w, score in zip(self.weights, scores.values(), strict=True))
        state.update(reward=sum(terms), metrics=scores)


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
        await self.rubric.score_rollout(state)
        return state
