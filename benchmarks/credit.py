"""Step credit against outcome-only GRPO on the shop: success by rollouts. The last line printed is JSON.

Both train the planner alone from one warm start, with no lessons, hints, critic or second attempt.
Each finished curve is kept under checkpoints/bench, so a run that was cut short goes on from there.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from turns import apart
from workloads import ROOT, Workload

from misstep.core.files import write_text
from misstep.core.keys import digest
from misstep.run_folder import RunFolder
from misstep.train.checkpoints import State
from misstep.train.context import WARM, TrainContext
from misstep.train.rl import Reinforcement
from misstep.train.schedule import Schedule
from misstep.train.tracking import Tracker
from misstep.types.episode import PLANNER

Curve = dict[int, float]
"""Greedy success, by the rollouts spent so far."""

ARMS = {
    "outcome": ("train.max_steps=32", "train.learning_rate=1e-4"),
    "steps": ("train.max_steps=16", "train.learning_rate=2e-4"),
}
SHARED = (
    "runtime.dtype=float32",
    "agent.max_attempts=1",
    "train.tasks_per_step=8",
    "train.num_generations=8",
    "train.eval_steps=8",
    "eval.max_dev_tasks=200",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--credit", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    arguments = parser.parse_args()
    measured = f"dev_tasks={ROOT}/rollouts/shop_tasks.py:{arguments.split}"
    curves: dict[str, dict[int, Curve]] = {credit: {} for credit in arguments.credit}
    for seed in arguments.seeds:
        for credit, own in curves.items():
            arm = (f"seed={seed}", f"train.credit={credit}", *ARMS[credit], measured)
            own[seed] = curve_of(Workload("shop", (*SHARED, *arm, *arguments.set)))
            print(f"{credit}, seed {seed}: {shown(own[seed])}", flush=True)
    means = {credit: mean_of(list(own.values())) for credit, own in curves.items()}
    for credit, curve in means.items():
        print(f"{credit}, mean: {shown(curve)}")
    found = compared(means["steps"], means["outcome"]) if len(means) == len(ARMS) else {}
    print(json.dumps({"curves": curves, "means": means, **found}))


def curve_of(workload: Workload) -> Curve:
    kept = ROOT / "checkpoints" / "bench" / f"credit-{digest(workload.runner().config.model_dump())}.json"
    if not workload.adapter.exists():
        apart(workload.warm_start)
    if not kept.exists():
        apart(train, workload, kept)
    return {int(rollouts): success for rollouts, success in json.loads(kept.read_text()).items()}


def train(workload: Workload, out: Path) -> None:
    context, state = TrainContext(workload.runner()), State()
    for name in (WARM[PLANNER], PLANNER):
        context.model.load_adapter(name, workload.adapter)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        tracker = Tracker(folder, "bench", context.config, context.ranks, context.progress, keep=0)
        stage = Reinforcement(context, folder, tracker, state)
        stage.checkpoint(None, measured=True)
        stage.train(Schedule(context.config.train.max_steps))
        spent = [line["rollouts"] for line in folder.metrics() if line["stage"] == "rl"]
    write_text(out, json.dumps({sum(spent[:step]): success for step, success in state.dev_success.items()}))


def mean_of(curves: list[Curve]) -> Curve:
    return {rollouts: fmean(curve[rollouts] for curve in curves) for rollouts in curves[0]}


def compared(ours: Curve, baseline: Curve) -> dict[str, float | None]:
    """The baseline gets the best point of its curve, chosen after the fact."""
    best = max(baseline.values())

    def first_at_best(curve: Curve) -> int | None:
        return next((rollouts for rollouts, success in curve.items() if success >= best), None)

    return {"best": best, "outcome_needs": first_at_best(baseline), "steps_needs": first_at_best(ours)}


def shown(curve: Curve) -> str:
    return ", ".join(f"{success:.1%} at {rollouts}" for rollouts, success in curve.items())


if __name__ == "__main__":
    main()
