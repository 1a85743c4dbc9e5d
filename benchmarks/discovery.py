"""Finding the right tool among 10, 100 and 500 of BFCL's. The last line printed is JSON."""

import argparse
import json
from pathlib import Path

from misstep.agents.discovery import ranked
from misstep.agents.spec import RolloutSpec
from misstep.config.reader import read_config
from misstep.rollouts.broken import tools_of
from misstep.rollouts.rates import rate, share
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.types.plan import solution_plan

ROOT = Path(__file__).resolve().parent.parent
SIZES, SHOWN = (10, 100, 500), (1, 3, 5, 10, 20)
ONE_REPLY = ("strategy=plan_solve", "agent.max_attempts=1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["train", "dev", "test"], default="test")
    parser.add_argument("--run", type=Path, help="a run on BFCL, whose planner's success is measured too")
    parser.add_argument("--shown", type=int, default=3, help="tools that its planner is shown")
    arguments, found, engine = parser.parse_args(), {}, None
    config = RunFolder.existing(arguments.run).config_file if arguments.run else ROOT / "configs/bfcl.yaml"
    for size in SIZES:
        env = f"env={ROOT}/rollouts/bfcl_catalogue.py:Catalogue{size}"
        runner = RolloutRunner(read_config(config, [env, f"agent.max_tools={arguments.shown}", *ONE_REPLY]))
        tasks = [t for t in getattr(runner.splits, arguments.split) if "headline" in t.tags and t.solution]
        ranks = [ranked(tools_of(runner, t), t.goal).index(solution_plan(t)[0].tool) for t in tasks]
        found[size] = {"n": len(tasks), "recall": {k: share(rank < k for rank in ranks) for k in SHOWN}}
        if arguments.run:
            from misstep.train.context import TrainContext

            context = TrainContext(runner, engine)
            context.load(RunFolder(arguments.run).bundle)
            episodes, engine = (
                context.run([RolloutSpec(t, f"test/{t.id}") for t in tasks], title="tasks"),
                context.engine,
            )
            found[size] |= rate([episode.success for episode in episodes])
        print(size, found[size], flush=True)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
