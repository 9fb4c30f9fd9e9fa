"""An OpenAI Agents SDK app whose lead has a sub-agent as a tool. It runs in the agents' own environment."""

import sys
from pathlib import Path

from agents import Agent, Runner, function_tool

RULES = " ".join(f"Rule {n}: check each figure against the file, and say which file it came from." for n in range(60))


@function_tool(strict_mode=False)  # SGLang enforces a grammar for strict tools, and the rig's model follows none
def read(filePath: str) -> str:
    """Read a file in the working folder."""
    return Path(filePath).read_text()


reader = Agent(name="reader", model="smollm", instructions=f"You read notes. {RULES}", tools=[read])
ask_reader = reader.as_tool("ask_reader", "Give a task to a reader.")
ask_reader.strict_json_schema = False
lead = Agent(name="lead", model="smollm", instructions=f"You lead a team. {RULES}", tools=[read, ask_reader])
print(Runner.run_sync(lead, sys.argv[1]).final_output)
