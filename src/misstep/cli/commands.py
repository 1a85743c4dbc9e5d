"""One function for each command. Those that need a model import torch late, after their input is checked."""

import asyncio
import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from misstep import plugins
from misstep.bundle import find_bundle, read_manifest
from misstep.cli import terminal
from misstep.cli.starter import write_starter
from misstep.config.reader import override, read_config
from misstep.config.schema import Config
from misstep.core.episode import Episode, read_episodes, write_episodes
from misstep.core.errors import UserError
from misstep.core.task import Cannot, Task
from misstep.envs.plain import Environments
from misstep.envs.tasks import first_few
from misstep.evaluate import checks, summary
from misstep.evaluate.audit import audit
from misstep.evaluate.measures import mean_rewards, measure
from misstep.evaluate.report import write_report
from misstep.evaluate.rescore import rescore
from misstep.evaluate.run_folder import RunFolder
from misstep.evaluate.suite import Suite
from misstep.export.adapters import export_adapters
from misstep.rollouts.job import Job
from misstep.rollouts.loop import Loop
from misstep.train.claims import choose_folder


class Result(NamedTuple):
    data: dict[str, Any]
    text: str


Command = Callable[[Namespace], Result | None]


def init(arguments: Namespace) -> Result:
    """Write a working starter: tools.py, tasks.jsonl and config.yaml."""
    paths = [str(path) for path in write_starter(arguments.dir)]
    return Result({"files": paths}, f"Wrote {', '.join(paths)}.\nNext: misstep train {paths[-1]}")


def check(arguments: Namespace) -> Result:
    """Validate the config, tools and tasks, replay the solutions, and audit the rewards."""
    suite = Suite(read_config(arguments.config, arguments.overrides))
    findings, splits = checks.check(suite), suite.splits
    audited = audit(suite)
    if audited.problems:
        raise UserError("\n".join(["The rewards can be gamed.", *audited.problems]))
    sizes = {"train": len(splits.train), "dev": len(splits.dev), "test": len(splits.test)}
    solutions = sum(bool(task.solution) for task in [*splits.train, *splits.dev, *splits.test])
    data = {"tools": len(findings.tools), "tasks": splits.given, "splits": sizes, "solutions": solutions}
    lines = [
        f"{len(findings.tools)} tools; {splits}.",
        f"All {solutions} solutions replay and are graded a success.",
        f"Honest work beats {len(audited.played)} kinds of cheat on {audited.tasks} tasks."
        if audited.matches
        else "The rewards were not audited: that needs a training task with a solution.",
        *(f"Warning: {warning}" for warning in findings.warnings),
    ]
    return Result(data | {"audit": audited.played, "warnings": findings.warnings}, "\n".join(lines))


def train(arguments: Namespace) -> Result | None:
    """Warm start, RL, evaluation, report and bundle."""
    suite = Suite(read_config(arguments.config, arguments.overrides))
    folder = choose_folder(suite.config, arguments.config.stem, arguments.resume)
    findings = checks.check(suite)
    findings.warnings += audit(suite).problems
    from misstep.train import pipeline

    finished = pipeline.train(suite, findings, folder)
    return _results(*finished) if finished else None


def evaluate(arguments: Namespace) -> Result:
    """Evaluate a finished run again."""
    folder = RunFolder.existing(arguments.run)
    config = folder.config(arguments.overrides)
    config.revision = read_manifest(find_bundle(folder.path)).revision
    suite = Suite(config)
    checks.check(suite)
    from misstep.train import arms
    from misstep.train.workbench import Workbench

    return _results(folder, arms.evaluate(Workbench(suite), folder))


def report(arguments: Namespace) -> Result:
    """Write a run's report.html again."""
    folder = RunFolder.existing(arguments.run)
    write_report(folder, arguments.overrides)
    return Result({"report": str(folder.report_file)}, f"Wrote {folder.report_file}")


def export(arguments: Namespace) -> Result:
    """Copy a run's adapters and manifest to a folder of their own."""
    manifest = export_adapters(arguments.run, arguments.out, arguments.overrides)
    adapters = {role: str(arguments.out / role) for role in manifest.roles}
    text = f"Wrote {' and '.join(adapters.values())}, PEFT adapters for {manifest.model}."
    return Result({"model": manifest.model, "adapters": adapters}, text)


def rollout(arguments: Namespace) -> Result:
    """Collect graded episodes, for at most eval.max_tasks tasks."""
    if arguments.samples < 1:
        raise UserError("--samples must be 1 or more.")
    names = (Path(f"episodes-{n}.jsonl" if n > 1 else "episodes.jsonl") for n in count(1))
    out = _unused(arguments.out) if arguments.out else next(name for name in names if not name.exists())
    config = read_config(arguments.config, arguments.overrides)
    bundle = find_bundle(arguments.bundle) if arguments.bundle else None
    if bundle and (trained_on := read_manifest(bundle).model) != config.model:
        raise UserError(f"{bundle} was trained on {trained_on}, not {config.model}. Set model={trained_on}.")
    suite = Suite(config)
    if bundle and not set(suite.roles) <= set((manifest := read_manifest(bundle)).roles):
        raise UserError(f"{bundle} has only a {manifest.roles[0]}. Set strategy={manifest.strategy}.")
    checks.check(suite)
    from misstep.train.workbench import Workbench

    bench = Workbench(suite)
    for role in suite.roles if bundle else ():
        bench.model.load_adapter(role, Path(bundle or "") / role)
    temperature = config.train.temperature if arguments.samples > 1 else 0.0
    jobs = [
        Job(task, f"{config.seed}/{task.id}/{sample}", temperature, faults=str(config.seed))
        for task in first_few(getattr(suite.splits, arguments.split), config.eval.max_tasks)
        for sample in range(arguments.samples)
    ]
    episodes = bench.run(jobs, {role: role if bundle else None for role in suite.roles}, title="rollouts")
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


def run(arguments: Namespace) -> Result:
    """Solve one goal with a bundle, showing each step."""
    bundle = find_bundle(arguments.bundle)
    manifest = read_manifest(bundle)
    config = override(manifest.as_config(), arguments.overrides)
    if not arguments.goal.strip():
        raise UserError("The goal is empty. Say what the agent should do.")
    task = Task(goal=arguments.goal, setup=_json_object(arguments.setup), place="--setup")
    environments = Environments(plugins.load(arguments.env, "--env"), config.agent.tool_timeout)
    environments.studied = {tool.name: tool for tool in manifest.tools}

    async def solve() -> Episode:
        async with environments.open(task) as env:
            from misstep.backends.local import load_policies

            policies = load_policies(config, {role: bundle / role for role in manifest.roles})
            job = Job(task, calibration=manifest.calibration)
            return await Loop(manifest.strategy, config.agent).run(job, env, policies)

    episode = asyncio.run(solve())
    extras = {"answer": episode.answer, "declined": isinstance(episode.answer, Cannot)}
    return Result(episode.model_dump(mode="json") | extras, terminal.trace(episode))


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UserError("""--setup is not a JSON object. Write it as --setup '{"name": "value"}'.""")
    return value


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
