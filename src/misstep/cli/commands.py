"""The commands that start, check, train, evaluate and export a run.

Those that need a model import torch late, after their input is checked.
"""

import gc
import math
import textwrap
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from misstep.agents.strategies import STRATEGIES
from misstep.backends.formats import ModelNotFound
from misstep.bundle import find_bundle, read_manifest
from misstep.checks import tasks as checks
from misstep.checks.audit import audit
from misstep.checks.freshness import staleness
from misstep.checks.preview import preview
from misstep.checks.sizing import size
from misstep.cli import terminal
from misstep.cli.starter import write_starter
from misstep.config.reader import read_config
from misstep.core.errors import UserError
from misstep.core.values import as_json, shorten
from misstep.data.logs.importing import stored_episodes
from misstep.data.logs.tasks import NOTHING_NEW, read_logs
from misstep.data.run_split import as_trained, held_as, read_split
from misstep.eval import hierarchy_summary, summary
from misstep.export.adapters import export_bundle, push
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.progress import Progress
from misstep.train.run_lock import RUNS, choose_folder, kept_settings, reserve

SHOWN_CHARS = 6000
REGRESSED = 3


class Result(NamedTuple):
    data: dict[str, Any]
    text: str
    code: int = 0


Command = Callable[[Namespace], Result | None]


def init(arguments: Namespace) -> Result:
    """Write a working starter: tools.py, config.yaml, and tasks.jsonl or logs.jsonl."""
    paths = [str(path) for path in write_starter(arguments.dir, arguments.logs)]
    return Result({"files": paths}, f"Wrote {', '.join(paths)}.\nNext: misstep train {paths[-1]}")


def check(arguments: Namespace) -> Result:
    """Validate the config, tools and tasks, replay the solutions, audit the rewards, and show a prompt."""
    try:
        runner, notes = sized_runner(arguments.config, arguments.overrides), []
    except ModelNotFound as error:  # Tools and tasks can still be checked, as on a machine with no network.
        runner = sized_runner(arguments.config, [*arguments.overrides, "format=plan"])
        notes = [f"{error} Until then, this checks the plan format."]
    stale = staleness(runner)
    findings, splits = _checked(runner, stale), runner.splits
    if stale:
        raise UserError("\n".join(stale))
    if findings.set_aside:
        raise UserError(
            "\n".join([*findings.set_aside, "Training would set these solutions aside, and go on."])
        )
    findings.warnings += notes
    audited, shown = audit(runner), preview(runner)
    if audited.problems:
        raise UserError("\n".join(["The rewards can be gamed.", *audited.problems]))
    sizes = {"train": len(splits.train), "dev": len(splits.dev), "test": len(splits.test)}
    solutions = sum(bool(task.solution) for task in [*splits.train, *splits.dev, *splits.test])
    data = {"tools": len(findings.tools), "tasks": splits.given, "splits": sizes, "solutions": solutions}
    data |= {"format": runner.config.format, "solutions_with_unseen_ids": len(runner.guessing)}
    lines = [
        f"The prompt for {shown['task']} ({'about ' * shown['estimated']}{shown['tokens']} tokens):",
        "",
        textwrap.indent(shorten(shown["text"], SHOWN_CHARS), "  "),
        "",
        f"{len(findings.tools)} tools, in the {runner.config.format} format; {splits}.",
        f"All {solutions} solutions replay and are graded a success.",
        f"Honest work beats {len(audited.played)} kinds of cheat on {audited.tasks} tasks."
        if audited.matches
        else "The rewards were not audited: that needs a training task with a solution.",
        *(f"Warning: {warning}" for warning in findings.warnings),
    ]
    data |= {"audit": audited.played, "prompt": shown, "warnings": findings.warnings}
    return Result(data, "\n".join(lines))


def sized_runner(config_file: Path, overrides: Sequence[str]) -> RolloutRunner:
    runner = RolloutRunner(read_config(config_file, overrides))
    size(runner.config, runner.splits)
    return runner


def _with_folder(
    arguments: Namespace, overrides: Sequence[str], name: str
) -> tuple[RolloutRunner, RunFolder]:
    runner = sized_runner(arguments.config, overrides)
    folder = choose_folder(runner.config, name, arguments.resume)
    kept = kept_settings(folder)
    return sized_runner(arguments.config, [*overrides, *kept]) if kept else runner, folder


def _checked(runner: RolloutRunner, stale: list[str]) -> checks.Findings:
    """Check the tasks, and put any staleness first in the error.

    Leaking state also makes solutions fail, and is then the thing to fix.
    """
    try:
        return checks.check(runner)
    except UserError as error:
        raise UserError("\n".join([*stale, str(error)])) from None


def train(arguments: Namespace) -> Result | None:
    """Warm start, RL, evaluation, report and bundle."""
    return _train(arguments)


def retrain(arguments: Namespace) -> Result | None:
    """Train a run anew with what its server handed over, and compare the two on the run's test tasks."""
    old, log = RunFolder.existing(arguments.run), str(arguments.log.resolve())
    _check_comparable(old.bundle, arguments.tolerance)
    if next(read_logs([log], "logs"), None) is None:
        raise UserError(f"{arguments.log}: {NOTHING_NEW}")
    out = arguments.out or old.path.resolve().with_name(f"{old.path.resolve().name}-next")
    logs = [
        *dict.fromkeys([log, *old.config().logs])
    ]  # The newest first, since a goal takes its first success.
    settings = [f"logs={as_json(logs)}", f"output_dir={out}", *arguments.overrides]
    trained = _train(Namespace(config=old.config_file, overrides=settings, resume=arguments.resume), old)
    gc.collect()  # So that two models are never held at once.
    gate = _against(
        Namespace(
            run=out,
            against=old.path,
            config=None,
            overrides=arguments.overrides,
            tolerance=arguments.tolerance,
        )
    )
    return trained and Result(
        trained.data | {"against": gate.data}, f"{trained.text}\n\n{gate.text}", gate.code
    )


def _train(arguments: Namespace, held_by: RunFolder | None = None) -> Result | None:
    """Train a run. Its dev and test tasks are those of `held_by`, if that is given."""
    stage = Progress().stage
    with stage("checking the tasks"):
        runner, folder = _with_folder(arguments, arguments.overrides, arguments.config.stem)
        if held_by:
            runner.splits = held_as(held_by, runner.config, runner.splits)
        findings = _ready_to_train(runner)
    with stage("loading the model"):
        from misstep.eval import arms
        from misstep.train.context import TrainContext
        from misstep.train.pipeline import training

        context = TrainContext(runner)
    is_new = runner.config.output_dir is None and not arguments.resume
    run = context.ranks.on_main(lambda: reserve(folder) if is_new else folder)
    with stage("the run"), training(context, findings, run) as tracker:
        results = arms.evaluate(context, run)
        tracker.summarise(results)
    return _results(run, results) if context.ranks.is_main else None


def compare(arguments: Namespace) -> Result | None:
    """Train each strategy for the same time, and test them on the same tasks."""
    if not 0 < arguments.minutes < math.inf:
        raise UserError("--minutes must be above 0.")
    out, entrants = arguments.out or RUNS / f"{arguments.config.stem}-strategies", {}
    for strategy in dict.fromkeys(arguments.strategies.split(",") if arguments.strategies else STRATEGIES):
        name = strategy.strip().rpartition(":")[2]
        if name in entrants:
            raise UserError(f"--strategies names two that are called `{name}`. Rename one.")
        settings = [f"strategy={strategy.strip()}", f"output_dir={out / name}"]
        runner, folder = _with_folder(arguments, [*arguments.overrides, *settings], name)
        entrants[name] = runner, _ready_to_train(runner), folder
    from misstep.eval.compare import compare_strategies

    if not (results := compare_strategies(entrants, 60 * arguments.minutes, out)):
        return None
    lines = [
        terminal.table(summary.STRATEGY_COLUMNS, summary.strategy_rows(results)),
        "",
        *map(summary.sentence, results["comparisons"]),
        f"Report: {out / 'report.html'}",
    ]
    return Result({"report": str(out / "report.html")} | results, "\n".join(lines))


def _ready_to_train(runner: RolloutRunner) -> checks.Findings:
    if not runner.local:
        raise UserError("Every role has an endpoint in `roles`, so there is nothing to train. Remove one.")
    for path in runner.config.warm_start.episodes:
        # A bad file should fail before the run's folder is made.
        deque(stored_episodes(path, "warm_start.episodes", runner.splits.warnings), maxlen=0)
    stale = staleness(runner)
    findings = _checked(runner, stale)
    findings.warnings += [*stale, *audit(runner).problems]
    return findings


def evaluate(arguments: Namespace) -> Result:
    """Evaluate a finished run again, or compare its bundle with another."""
    if arguments.against:
        return _against(arguments)
    if arguments.config:
        raise UserError("--config goes with --against. A run is evaluated with its own config and overrides.")
    folder = RunFolder.existing(arguments.run)
    config = folder.config(arguments.overrides)
    config.revision = read_manifest(find_bundle(folder.path)).revision
    runner = RolloutRunner(config)
    runner.splits = as_trained(folder, config, runner.splits)
    with Progress().stage("the evaluation"):
        checks.check(runner)
        from misstep.eval import arms
        from misstep.train.context import TrainContext

        return _results(folder, arms.evaluate(TrainContext(runner), folder))


def _check_comparable(old: Path, tolerance: float) -> None:
    """Refuse a comparison before any work is spent on it."""
    read_manifest(find_bundle(old))
    if not 0 <= tolerance <= 100:
        raise UserError("--tolerance is in points, from 0 to 100.")


def _against(arguments: Namespace) -> Result:
    new, old = find_bundle(arguments.run), find_bundle(arguments.against)
    _check_comparable(old, arguments.tolerance)
    run = RunFolder(new.resolve().parent)
    if not (arguments.config or run.marker.exists()):
        raise UserError(f"{arguments.run} is a bundle with no run around it. Give the tasks with --config.")
    kept = [] if arguments.config else kept_settings(run)
    runner = sized_runner(arguments.config or run.config_file, [*kept, *arguments.overrides])
    if not arguments.config:
        runner.splits = as_trained(run, runner.config, runner.splits)
    trained = {name for bundle in (new, old) for name in read_split(RunFolder(bundle.resolve().parent)).train}
    runner.splits.test[:] = [task for task in runner.splits.test if task.fingerprint not in trained]
    if not runner.splits.test:
        raise UserError("One run or the other was trained on every test task. Give others as `eval_tasks`.")
    checks.check(runner)
    from misstep.eval import regression

    results = regression.against(runner, new, old, arguments.tolerance / 100)
    verdict = (
        f"{'A' if results['regressed'] else 'No'} regression of more than {arguments.tolerance:g} points."
    )
    lines = [
        terminal.table(summary.COLUMNS, summary.rows(results)),
        summary.sentence(results["comparisons"][0]),
    ]
    return Result(results, "\n".join([*lines, verdict]), REGRESSED * results["regressed"])


def export(arguments: Namespace) -> Result:
    """Write a run's adapters, merged weights or GGUF files, and check them against the trained model."""
    exported = export_bundle(arguments.run, arguments.out, arguments.format, arguments.overrides)
    lines = [f"Wrote {arguments.out}, for {exported['model']}."]
    lines += [
        f"The {role} is within {errors['gap']:.1g} of the trained one in log-probability, and "
        f"{errors['effect']:.2g} from the base model."
        for role, errors in exported["checks"].items()
    ]
    if arguments.push:
        exported["url"] = push(arguments.out, arguments.push)
        lines.append(f"Pushed to {exported['url']}")
    return Result(
        exported, "\n".join([*lines, "Serve it with:", *(f"  {c}" for c in exported["commands"].values())])
    )


def _results(folder: RunFolder, results: dict[str, Any]) -> Result:
    paths = {"run": str(folder.path), "bundle": str(folder.bundle), "report": str(folder.report_file)}
    lines = [terminal.table(summary.COLUMNS, summary.rows(results)), "", *summary.conclusions(results)]
    if money := hierarchy_summary.money_rows(results):
        table = terminal.table(hierarchy_summary.MONEY_COLUMNS, money)
        lines = [table, *hierarchy_summary.money_remarks(results), "", *lines]
    return Result(
        paths | results, "\n".join([*lines, f"Bundle: {folder.bundle}", f"Report: {folder.report_file}"])
    )
