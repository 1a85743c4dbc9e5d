"""`reflexion` against `reflect` with one run's adapters, on test tasks that it left unplayed.

The memory is filled in two ways: from the run's training, and from the critic's own reflections in its
evaluation, with no grade. The last line printed is JSON.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from misstep import read_episodes
from misstep.agents.memory import Memory
from misstep.agents.spec import RolloutSpec
from misstep.bundle import read_manifest
from misstep.checks import tasks as checks
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import paired
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.context import TrainContext

MEASURES = ("success", "first_attempt", "wrong_change_rate", "tokens_per_task")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="a run of `reflect` whose `eval.max_tasks` left test tasks over"
    )
    run = RunFolder.existing(parser.parse_args().run)
    runner, calibration = RolloutRunner(run.config()), read_manifest(run.bundle).calibration
    checks.check(runner)
    context = TrainContext(runner)
    context.load(run.bundle)

    earlier = list(read_episodes(run.episodes_file("eval-trained")))
    memories = {"training": Memory(), "earlier_tasks": Memory()}
    memories["earlier_tasks"].remember(earlier)
    for step in range(1, run.saved_steps()[-1] + 1):
        rollouts = (e for e in read_episodes(run.episodes_file(f"step-{step}")) if e.attempts)
        memories["training"].add((e, truth) for e in rollouts if (truth := e.attempts[0].truth))

    played = {episode.task.fingerprint for episode in earlier}
    tasks = [task for task in runner.splits.test if task.fingerprint not in played]
    specs = [RolloutSpec(task, f"test/{task.id}", faults="test", calibration=calibration) for task in tasks]
    plain = context.run(specs, title="reflect")
    found = {"reflect": {name: measure(plain)[name] for name in MEASURES}}
    for source, memory in memories.items():
        recalled = (replace(spec, lessons=memory.recall(spec.task, runner.config)) for spec in specs)
        advised = [spec for spec in recalled if spec.lessons]  # The others get `reflect`'s own prompts.
        again = {episode.id: episode for episode in context.run(advised, title=f"reflexion: {source}")}
        episodes = [again.get(episode.id, episode) for episode in plain]
        found[source] = {name: measure(episodes)[name] for name in MEASURES}
        found[source] |= {"lessons": len(memory), "advised": len(advised), **paired(episodes, plain)}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
