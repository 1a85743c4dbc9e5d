"""One function for each command. Those that need a model import torch late, after their input is checked."""

import math
import textwrap
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from misstep.agents.spec import RolloutSpec
from misstep.agents.strategies import STRATEGIES
from misstep.backends.formats import ModelNotFound
from misstep.bundle import check_roles, find_bundle, read_manifest
from misstep.checks import tasks as checks
from misstep.checks.audit import audit
from misstep.checks.freshness import staleness
from misstep.checks.preview import preview
from misstep.checks.sizing import size
from misstep.cli import terminal
from misstep.cli.starter import write_starter
from misstep.config.reader import override, read_config
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.values import shorten
from misstep.data.episode_files import read_episodes, write_episodes
from misstep.data.importing import stored_episodes
from misstep.data.tasks import first_few
from misstep.eval import diagnosis, summary
from misstep.eval.report import write_diagnosis, write_report
from misstep.export.adapters import export_bundle, push
from misstep.rollouts.metrics import mean_rewards, measure
from misstep.rollouts.rescore import rescore
from misstep.rollouts.runner import RolloutRunner
from misstep.run_folder import RunFolder
from misstep.train.run_lock import RUNS, choose_folder, kept_settings
from misstep.types.episode import LARGE, PLANNER, Episode
from misstep.types.routing import LARGE_ROUTE

SHOWN_CHARS = 6000
REGRESSED = 3


class Result(NamedTuple):
    data: dict[str, Any]
    text: str
    code: int = 0


Command = Callable[[Namespace], Result | None]


def init(arguments: Namespace) -> Result:
    """Write a working starter: tools.py, tasks.jsonl and config.yaml."""
    paths = [str(path) for path in write_starter(arguments.dir)]
    return Result({"files": paths}, f"Wrote {', '.join(paths)}.\nNext: misstep train {paths[-1]}")


def check(arguments: Namespace) -> Result:
    """Validate the config, tools and tasks, replay the solutions, audit the rewards, and show a prompt."""
    try:
        runner, notes = _sized(arguments.config, arguments.overrides), []
    except ModelNotFound as error:  # Tools and tasks can still be checked, as on a machine with no network.
        runner = _sized(arguments.config, [*arguments.overrides, "format=plan"])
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


def _sized(config_file: Path, overrides: Sequence[str]) -> RolloutRunner:
    runner = RolloutRunner(read_config(config_file, overrides))
    size(runner.config, runner.splits)
    return runner


def _with_folder(
    arguments: Namespace, overrides: Sequence[str], name: str
) -> tuple[RolloutRunner, RunFolder]:
    runner = _sized(arguments.config, overrides)
    folder = choose_folder(runner.config, name, arguments.resume)
    kept = kept_settings(folder)
    return _sized(arguments.config, [*overrides, *kept]) if kept else runner, folder


def _checked(runner: RolloutRunner, stale: list[str]) -> checks.Findings:
    """Leaking state also makes solutions fail, and is then the thing to fix."""
    try:
        return checks.check(runner)
    except UserError as error:
        raise UserError("\n".join([*stale, str(error)])) from None


def train(arguments: Namespace) -> Result | None:
    """Warm start, RL, evaluation, report and bundle."""
    runner, folder = _with_folder(arguments, arguments.overrides, arguments.config.stem)
    findings = _ready_to_train(runner)
    from misstep.eval import arms
    from misstep.train.context import TrainContext
    from misstep.train.pipeline import training

    context = TrainContext(runner)
    run = context.ranks.on_main(lambda: folder)
    with training(context, findings, run) as tracker:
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
        own = [f"strategy={strategy.strip()}", f"output_dir={out / name}"]
        runner, folder = _with_folder(arguments, [*arguments.overrides, *own], name)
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
        deque(stored_episodes(path), maxlen=0)  # A bad file should fail before the run's folder is made.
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
    checks.check(runner)
    from misstep.eval import arms
    from misstep.train.context import TrainContext

    return _results(folder, arms.evaluate(TrainContext(runner), folder))


def _against(arguments: Namespace) -> Result:
    new, old = find_bundle(arguments.run), find_bundle(arguments.against)
    read_manifest(old)  # So that a damaged one fails before the other is played.
    run = RunFolder(new.resolve().parent)
    if not (arguments.config or run.marker.exists()):
        raise UserError(f"{arguments.run} is a bundle with no run around it. Give the tasks with --config.")
    if not 0 <= arguments.tolerance <= 100:
        raise UserError("--tolerance is in points, from 0 to 100.")
    kept = [] if arguments.config else kept_settings(run)
    runner = _sized(arguments.config or run.config_file, [*kept, *arguments.overrides])
    checks.check(runner)
    from misstep.eval import regression

    found = regression.against(runner, new, old, arguments.tolerance / 100)
    verdict = f"{'A' if found['regressed'] else 'No'} regression of more than {arguments.tolerance:g} points."
    lines = [terminal.table(summary.COLUMNS, summary.rows(found)), summary.sentence(found["comparisons"][0])]
    return Result(found, "\n".join([*lines, verdict]), REGRESSED * found["regressed"])


def report(arguments: Namespace) -> Result:
    """Write a run's report.html again, or diagnose a file of episodes."""
    if arguments.run.is_file():
        out = arguments.run.with_name(f"{arguments.run.name.partition('.jsonl')[0]}.report.html")
        prices = override(Config(model="", env="", tasks=""), arguments.overrides).agent
        found = write_diagnosis(out, arguments.run, prices)
        tables = [f"{terminal.table(*own)}\n" for own in diagnosis.tables(found).values()]
        text = "\n".join([*tables, *diagnosis.sentences(found), f"Wrote {out}"])
        return Result({"report": str(out)} | found, text)
    folder = RunFolder.existing(arguments.run)
    write_report(folder, arguments.overrides)
    return Result({"report": str(folder.report_file)}, f"Wrote {folder.report_file}")


def import_logs(arguments: Namespace) -> Result:
    """Turn OpenAI and Anthropic chat logs into episodes."""
    from misstep.data import importing  # It loads NumPy.

    out, rejects = _unused(arguments.out), _unused(importing.rejects_file(arguments.out))
    counts = importing.import_logs(arguments.logs, out, arguments.redact_personal)
    data: dict[str, Any] = {name.replace(" ", "_"): count for name, count in counts.items()}
    data |= {"out": str(out), "rejects": str(rejects) if counts["rejected"] else None}
    lines = [f"{name.capitalize()}: {count}" for name, count in counts.items() if count]
    lines += [f"The rejected lines are in {rejects}."] if counts["rejected"] else []
    return Result(data, "\n".join([*lines, f"Wrote {out}. Next: misstep report {out}"]))


def export(arguments: Namespace) -> Result:
    """Write a run's adapters, merged weights or GGUF files, and check them against the trained model."""
    found = export_bundle(arguments.run, arguments.out, arguments.format, arguments.overrides)
    lines = [f"Wrote {arguments.out}, for {found['model']}."]
    lines += [
        f"The {role} is within {own['gap']:.1g} of the trained one in log-probability, and "
        f"{own['effect']:.2g} from the base model."
        for role, own in found["checks"].items()
    ]
    if arguments.push:
        found["url"] = push(arguments.out, arguments.push)
        lines.append(f"Pushed to {found['url']}")
    return Result(
        found, "\n".join([*lines, "Serve it with:", *(f"  {c}" for c in found["commands"].values())])
    )


def rollout(arguments: Namespace) -> Result:
    """Collect graded episodes, for at most eval.max_tasks tasks."""
    if arguments.samples < 1:
        raise UserError("--samples must be 1 or more.")
    names = (Path(f"episodes-{n}.jsonl" if n > 1 else "episodes.jsonl") for n in count(1))
    out = _unused(arguments.out) if arguments.out else next(name for name in names if not name.exists())
    bundle = find_bundle(arguments.bundle) if arguments.bundle else None
    manifest = read_manifest(bundle) if bundle else None
    runner = _sized(arguments.config, arguments.overrides)
    config = runner.config
    if bundle and manifest:
        if manifest.model != config.model:
            raise UserError(
                f"{bundle} was trained on {manifest.model}, not {config.model}. Set model={manifest.model}."
            )
        if manifest.format is not config.format:  # Its adapters know only their own prompts.
            prompting = {key: getattr(manifest.agent, key) for key in ("tool_detail", "max_result_chars")}
            config.format, config.agent = manifest.format, config.agent.model_copy(update=prompting)
            runner = runner.with_agent(config)
        check_roles(bundle, manifest, runner.local)
    if arguments.large and LARGE[PLANNER] not in config.roles:
        raise UserError(f"--large needs a large model. Give `roles.{LARGE[PLANNER]}` a `url` and a `model`.")
    checks.check(runner)
    from misstep.train.context import TrainContext

    context = TrainContext(runner)
    if bundle:
        context.load(bundle)
        context.recall(bundle)
    route = LARGE_ROUTE if arguments.large else ""
    temperature = config.train.temperature if arguments.samples > 1 else 0.0
    specs = [
        RolloutSpec(
            task, f"{config.seed}/{task.id}/{sample}", temperature, faults=str(config.seed), route=route
        )
        for task in first_few(getattr(runner.splits, arguments.split), config.eval.max_tasks)
        for sample in range(arguments.samples)
    ]
    if manifest and manifest.untrained:
        episodes = context.run_untrained(specs, "rollouts")
    else:
        episodes = context.run(
            specs, {role: role if bundle else None for role in runner.roles}, title="rollouts"
        )
    write_episodes(out, episodes)
    return _scores(episodes, out)


def score(arguments: Namespace) -> Result:
    """Score stored episodes again."""
    out = _unused(arguments.out) if arguments.out else None
    episodes = list(read_episodes(arguments.episodes))
    if not episodes:
        raise UserError(f"{arguments.episodes}: holds no episodes. Write some with `misstep rollout`.")
    around = RunFolder(arguments.episodes.resolve().parent.parent)
    config_file = arguments.config or (around.config_file if around.marker.exists() else None)
    if config_file:
        episodes = rescore(episodes, read_config(config_file, arguments.overrides), replay=True)
    else:
        episodes = rescore(
            episodes, override(Config(model="", env="", tasks=""), arguments.overrides), replay=False
        )
    if out:
        write_episodes(out, episodes)
    return _scores(episodes, out)


def _unused(path: Path) -> Path:
    if path.exists():
        raise UserError(f"{path} already exists. Give --out a new file.")
    return path


def _results(folder: RunFolder, results: dict[str, Any]) -> Result:
    paths = {"run": str(folder.path), "bundle": str(folder.bundle), "report": str(folder.report_file)}
    lines = [terminal.table(summary.COLUMNS, summary.rows(results)), "", *summary.conclusions(results)]
    return Result(
        paths | results, "\n".join([*lines, f"Bundle: {folder.bundle}", f"Report: {folder.report_file}"])
    )


def _scores(episodes: Sequence[Episode], out: Path | None) -> Result:
    found, rewards = measure(episodes), mean_rewards(episodes)
    lines = [
        terminal.table(("reward", "mean"), ((name, f"{mean:.3f}") for name, mean in rewards.items())),
        f"{len(episodes)} episodes, {summary.percent(found['success'])} solved.",
    ]
    if found["excluded"]:
        lines.append(f"{found['excluded']} left out: {next(e.excluded for e in episodes if e.excluded)}")
    data = {"episodes": len(episodes), **found, "rewards": rewards, "out": str(out) if out else None}
    return Result(data, "\n".join([*lines, *([f"Wrote {out}"] if out else [])]))
