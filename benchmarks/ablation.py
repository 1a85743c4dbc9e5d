"""Each part of RL removed in turn, at equal time, from one warm start. The last line printed is JSON.

Each arm is a run of its own under checkpoints/bench, so a table that was cut short goes on from there.
"""

import argparse
import json
from pathlib import Path

from warm_branches import PLANNER_ALONE, branch, warm_start
from workloads import ROOT

from misstep.eval.compare import compare_strategies
from misstep.eval.summary import sentence
from misstep.train.checkpoints import read_state

WHOLE = "whole"
ARMS = {
    WHOLE: (),
    "no_step_advantages": ("train.credit=outcome",),
    "no_grpo": ("train.credit=none",),
    "no_expert_iteration": ("train.lesson_weight=0",),
    "no_whitening": ("train.optimiser=muon", "train.learning_rate=4e-4"),
    "adamw": ("train.optimiser=adamw",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "pass-fail.yaml")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--minutes", type=float, default=8, help="of RL, for each arm")
    parser.add_argument("--pair", action="store_true", help="train the critic too")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    arguments = parser.parse_args()
    config, settings = arguments.config, [*PLANNER_ALONE * (not arguments.pair), *arguments.set]
    entrants = {"warm_start": warm_start(config, settings)}
    warm = entrants["warm_start"][-1]
    for arm in arguments.arms:
        entrants[arm] = branch(warm, config, [*settings, *ARMS[arm]], f"{arm}-{arguments.minutes:g}")
    seconds = read_state(warm.checkpoint(0)).warm_start_seconds + 60 * arguments.minutes
    baseline = WHOLE if WHOLE in entrants else None
    if results := compare_strategies(entrants, seconds, warm.path.parent, baseline):
        for arm, row in results["strategies"].items():
            print(f"{arm:<22}{row['success']:.1%} in {row['rl_steps']} RL steps")
        print(*map(sentence, results["comparisons"]), json.dumps(results), sep="\n")


if __name__ == "__main__":
    main()
