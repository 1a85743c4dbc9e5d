"""Each part of the algorithm removed in turn, at equal time. The last line printed is JSON.

Each arm is a run of its own under checkpoints/bench, so a table that was cut short goes on from there.
"""

import argparse
import json
from pathlib import Path

from workloads import ROOT

from misstep.checks import tasks as checks
from misstep.cli.commands import sized_runner
from misstep.core.keys import digest
from misstep.eval.compare import compare_strategies
from misstep.eval.summary import sentence
from misstep.run_folder import RunFolder

ARMS = {
    "whole": (),
    "no_branching": ("train.credit=gigpo",),
    "no_step_advantages": ("train.credit=outcome",),
    "no_grpo": ("train.credit=none",),
    "no_expert_iteration": ("train.lesson_weight=0",),
    "no_whitening": ("train.optimiser=muon",),
    "adamw": ("train.optimiser=adamw",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "pass-fail.yaml")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--minutes", type=float, default=15, help="for each arm, with its warm start")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    arguments = parser.parse_args()
    name = digest(arguments.config.read_text(encoding="utf-8"), arguments.minutes, arguments.set)
    out, entrants = ROOT / "checkpoints" / "bench" / f"ablation-{name}", {}
    for arm in arguments.arms:
        runner = sized_runner(arguments.config, [*ARMS[arm], *arguments.set])
        entrants[arm] = runner, checks.check(runner), RunFolder(out / arm)
    if results := compare_strategies(entrants, 60 * arguments.minutes, out):
        for arm, row in results["strategies"].items():
            print(f"{arm:<22}{row['success']:.1%} in {row['rl_steps']} RL steps")
        print(*map(sentence, results["comparisons"]), json.dumps(results), sep="\n")


if __name__ == "__main__":
    main()
