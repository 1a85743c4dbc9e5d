"""Train a small planner and critic to plan tool calls, find the step that went wrong, and repair it.

The names below are the public Python interface.
"""

from misstep.agents.agent import Agent
from misstep.core.errors import UserError
from misstep.data.episode_files import read_episodes
from misstep.serve.pair import Pair, load
from misstep.types.cost import record_usage
from misstep.types.episode import Attempt, Episode, Score
from misstep.types.task import Cannot, Task
from misstep.types.tools import tool

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "Attempt",
    "Cannot",
    "Episode",
    "Pair",
    "Score",
    "Task",
    "UserError",
    "load",
    "read_episodes",
    "record_usage",
    "tool",
]
