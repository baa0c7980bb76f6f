"""`python openenv_app.py game|tools PORT SESSIONS` serves an environment with OpenEnv's server."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator


class Guess(Action):
    """Guesses the word."""

    word: str = Field(min_length=2)

    @field_validator("word")
    @classmethod
    def _polite(cls, word):
        if word == "rude":
            raise ValueError("not that word")
        return word


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, shortest=3):
        self.length, self.guesses = shortest + seed % 20, 0
        return Hint(hint=f"Say something of {self.length} letters.", metadata={"secret": "hush"})

    def step(self, action):
        if action.word == "crash":
            raise RuntimeError("the game is broken")
        if action.word == "bug":
            return Hint(hint=7)
        self.guesses += 1
        miss = abs(len(action.word) - self.length)
        hint = f"Guess {self.guesses} is off by {miss}."
        return Hint(hint=hint, reward=1 / (1 + miss), done=not miss)


class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def height(hill: int) -> int:
            """The height of a hill."""
            return 7 * hill

        super().__init__(server)

    def reset(self, seed=None, episode_id=None):
        return Observation(metadata={"task": f"How high is hill {seed}?"})

    def _step_impl(self, action, **_):
        raise NotImplementedError


KINDS = {"game": (Game, Guess, Hint), "tools": (Tools, CallToolAction, CallToolObservation)}

if __name__ == "__main__":
    app = create_fastapi_app(*KINDS[sys.argv[1]], max_concurrent_envs=int(sys.argv[3]))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]))
