"""Whole conversations on the untrained model: `python benchmarks/conversations.py CONFIG [key=value ...]`.

Each is played on the model's own earlier turns, and ends at its first failure. Conversations with the same
tools are played together, so that their tool list is read once. The last line is JSON.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from misstep.agents.spec import RolloutSpec
from misstep.backends.formats import untrained_config
from misstep.backends.local import local_policies
from misstep.backends.model import Model
from misstep.backends.sampler import Sampler
from misstep.config.reader import read_config
from misstep.data.tasks import first_few
from misstep.eval.conversations import whole_tasks
from misstep.rollouts.broken import tools_of
from misstep.rollouts.rates import wilson
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import PLANNER, Episode, Stop


def main() -> None:
    given = RolloutRunner(read_config(Path(sys.argv[1]), sys.argv[2:]))
    runner = given.with_agent(config := untrained_config(given.config))
    policies = local_policies(Sampler(Model(config.model, config.revision, config.runtime)), {PLANNER: None})
    openings = first_few([task for task in runner.splits.test if not task.history], config.eval.max_tasks)
    tools = {task.id: sorted(tools_of(runner, task)) for task in openings}
    counts: Counter[str] = Counter()
    start = time.perf_counter()

    def run(specs: Sequence[RolloutSpec]) -> list[Episode]:
        episodes = runner.run(specs, policies)
        unanswerable = [episode for episode in episodes if episode.task.solution == []]
        counts.update(
            turns_played=len(episodes),
            turns_that_lack_a_value=len(unanswerable),
            asked_for_it=sum(episode.stop is Stop.ASKED for episode in unanswerable),
        )
        return episodes

    for _, alike in groupby(sorted(openings, key=lambda task: tools[task.id]), lambda task: tools[task.id]):
        rate = whole_tasks(run([RolloutSpec(task, f"test/{task.id}") for task in alike]), run)[
            "conversations"
        ]
        counts.update(conversations=rate["n"], solved=round(rate["n"] * rate["success"]))
        print(f"{dict(counts)}, of {len(openings)}", file=sys.stderr, flush=True)
    interval = wilson(counts["solved"], counts["conversations"])
    print(json.dumps({**counts, "ci95": interval, "seconds": round(time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
