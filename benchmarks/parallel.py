"""Wall time on BFCL's `parallel` tasks, with slow tools run at once and in turn. The last line is JSON."""

import argparse
import asyncio
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from discovery import ONE_REPLY

from misstep import plugins
from misstep.agents.spec import RolloutSpec
from misstep.backends.local import local_policies
from misstep.envs.classes import Environments
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.context import CURRENT, TrainContext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run on BFCL")
    parser.add_argument("--seconds", type=float, nargs="+", default=[0.3, 1.0], help="that a call takes")
    arguments, found = parser.parse_args(), {}
    run = RunFolder.existing(arguments.run)
    runner = RolloutRunner(run.config(ONE_REPLY))

    class Slow(plugins.load(runner.config.env, "env")):
        def __init__(self, seconds: float, read_only: bool) -> None:
            self._seconds, self._read_only = seconds, read_only

        def list_tools(self) -> list[dict[str, Any]]:
            return [tool | {"read_only": self._read_only} for tool in super().list_tools()]

        def call_tool(self, name: str, arguments: dict[str, Any]) -> None:
            time.sleep(self._seconds)
            super().call_tool(name, arguments)

    context, quick = TrainContext(runner), runner.environments
    context.load(run.bundle)
    jobs = [RolloutSpec(task, task.id) for task in runner.splits.test if "parallel" in task.tags]
    calls = sum(episode.cost.tool_calls for episode in context.run(jobs)) / len(jobs)
    for seconds in arguments.seconds:
        spent = {True: 0.0, False: 0.0}
        for job in jobs:
            for read_only in spent:  # In turns, so that a busy machine slows both alike.
                slow = Environments(partial(Slow, seconds, read_only), quick.timeout, quick.align)
                spent[read_only] += timed(context, slow, job) / len(jobs)
        found[seconds] = {
            "at_once": spent[True],
            "in_turn": spent[False],
            "cut": 1 - spent[True] / spent[False],
        }
        print(seconds, found[seconds], flush=True)
    print(json.dumps({"n": len(jobs), "calls_per_task": calls, "by_seconds": found}))


def timed(context: TrainContext, environments: Environments, job: RolloutSpec) -> float:
    """From the goal to the end, with no grading and nothing left in the model's cache."""

    async def play() -> None:
        async with environments.open(job.task) as env:
            await context.runner.loop.run(job, env, local_policies(context.engine, CURRENT))

    start = time.perf_counter()
    asyncio.run(play())
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
