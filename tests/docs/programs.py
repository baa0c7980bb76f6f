"""The manual's Python blocks. A test here runs each of them."""

from tests.docs.pages import example

TUTORIAL_REWARD = example("tutorial.md", "def score")
LOADING = example("tutorial.md", "from_pretrained")
REWARD = example("environments/graders.md", "def score")
GENERATOR = example("environments/graders.md", "def generate")
SCRIPT = example("environments/graders.md", "import json, subprocess")
TOOL = example("environments/agents.md", "def search")
GAME = example("environments/agents.md", "class Guessing")
HARNESS = example("environments/agents.md", "class Agent")
ALGORITHM = example("config/training.md", "def best_only")
CLIENT = example("commands/serving.md", "openai.OpenAI")
