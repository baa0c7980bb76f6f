"""An agent of OpenAI's Agents SDK, at its defaults."""

import json
import sys

from agents import Agent, Runner, function_tool


@function_tool
def double(a: int) -> int:
    """Doubles a number."""
    return 2 * a


agent = Agent(name="Doubler", instructions="Be brief.", tools=[double])
print(Runner.run_sync(agent, json.load(sys.stdin)["prompt"]).final_output)
