"""The manual's Python blocks. A test here runs each of them."""

from tests.docs.pages import example

TUTORIAL_REWARD = example("tutorial.md", "def score")
LOADING = example("tutorial.md", "from_pretrained")
REWARD = example("reference/graders.md", "def score")
GENERATOR = example("reference/graders.md", "def generate")
SCRIPT = example("reference/graders.md", "import json, subprocess")
TOOL = example("reference/environments.md", "def search")
GAME = example("reference/environments.md", "class Guessing")
HARNESS = example("reference/environments.md", "class Agent")
AGENT = example("how-to/train-your-agent.md", "OpenAI()")
ALGORITHM = example("reference/training.md", "def best_only")
STAGE = example("extending.md", "class RewardWeighted")
NPO = example("extending.md", "class Npo(")
ON_POLICY = example("extending.md", "class BestOfGroup(")
GRADER_KIND = example("extending.md", "class EndsWithConfig")
CLIENT = example("reference/serving.md", "openai.OpenAI")
TRL_SCRIPT = example("how-to/from-trl-or-verl.md", "trainer.train()")
NOTEBOOK = example("how-to/notebook.md", "rlrun.load")
LOAD_QLORA = example("how-to/out-of-memory.md", "BitsAndBytesConfig")
MAP = example("reference/data.md", "def row(")
SHORT_ROWS = example("reference/code-data-sets.md", "def short_rows")
