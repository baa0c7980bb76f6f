"""`rlrun serve-env` in a thread, and a client of it."""

import asyncio
import textwrap
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import httpx

from orchestrator.integrations.synth.server.serve import ServerOptions, serve_environments
from orchestrator.validation.runner import load_config

GAMES = """
[[environment]]
kind = "wordle"
[[environment]]
kind = "sokoban"
held_out = 4
"""
OWN = '[environment]\nkind = "python"\nfactory = "./own.py:Own"\n'


def write_config(folder, text, source=None):
    if source:
        (folder / "own.py").write_text(textwrap.dedent(source))
    (path := folder / "served.toml").write_text(f'[model]\nbase = "org/model"\n{text}')
    return path


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, verify=False, timeout=60)
        self.url, self.heard = url, ""

    def call(self, path, expect=200, **body):
        response = self.post(path, json=body)
        assert response.status_code == expect, response.text
        self.heard += response.text
        return response.json()

    def create(self, name, expect=200, run="run", **body):
        return self.call("/env/create", expect, env_name=name, rl_run_id=run, **body)

    def step(self, env, expect=200, tool="interact", **args):
        calls = [{"tool": tool, "args": args}]
        return self.call("/env/step", expect, env_id=env["env_id"], tool_calls=calls)

    def status(self, run="run"):
        return self.get(f"/run/status/{run}").json()["status"]


@contextmanager
def served(config, key_env=None, names=(), max_episodes=64, idle_s=600):
    options = ServerOptions("127.0.0.1", 0, key_env, list(names), max_episodes, idle_s)
    loop, ready = asyncio.new_event_loop(), Future()
    serving = loop.create_task(
        serve_environments(load_config(config), config, options, ready.set_result)
    )

    def run():
        try:
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(serving)
        except Exception as error:
            ready.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    try:
        with Client(ready.result()) as client:
            yield client
    finally:
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
        loop.close()
