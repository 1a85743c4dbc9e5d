"""The commands that collect, import, score and report on episodes."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from misstep.agents.spec import RolloutSpec
from misstep.bundle import check_roles, find_bundle, read_manifest
from misstep.checks import tasks as checks
from misstep.cli import terminal
from misstep.cli.commands import Result, sized_runner
from misstep.config.reader import override, read_config
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.data.episode_files import read_episodes, write_episodes
from misstep.data.tasks import first_few
from misstep.eval import summary
from misstep.eval.report import write_diagnosis, write_report
from misstep.rollouts.metrics import mean_rewards, measure
from misstep.rollouts.rescore import rescore
from misstep.run_folder import RunFolder
from misstep.types.episode import LARGE, PLANNER, Episode
from misstep.types.routing import LARGE_ROUTE


def report(arguments: Namespace) -> Result:
    """Write a run's report.html again, or diagnose a file of episodes."""
    if arguments.run.is_file():
        out = arguments.run.with_name(f"{arguments.run.name.partition('.jsonl')[0]}.report.html")
        prices = override(Config(model="", env="", tasks=""), arguments.overrides).agent
        diagnosed, sentences, tables = write_diagnosis(out, arguments.run, prices)
        text = "\n".join(
            [*(f"{terminal.table(*table)}\n" for table in tables.values()), *sentences, f"Wrote {out}"]
        )
        return Result({"report": str(out)} | diagnosed, text)
    folder = RunFolder.existing(arguments.run)
    write_report(folder, arguments.overrides)
    return Result({"report": str(folder.report_file)}, f"Wrote {folder.report_file}")


def import_logs(arguments: Namespace) -> Result:
    """Turn an agent's logs into episodes."""
    from misstep.data.logs import importing  # It loads NumPy.

    out, rejects = _unused(arguments.out), _unused(importing.rejects_file(arguments.out))
    counts = importing.import_logs(arguments.logs, out, arguments.redact_personal)
    unread = [name for name in counts if name.startswith(importing.UNREAD)]
    data: dict[str, Any] = {name.replace(" ", "_"): n for name, n in counts.items() if name not in unread}
    data["not_understood"] = {name.removeprefix(importing.UNREAD): counts[name] for name in unread}
    data |= {"out": str(out), "rejects": str(rejects) if counts["rejected"] else None}
    lines = [f"{name.capitalize()}: {count}" for name, count in counts.items() if count]
    lines += [f"The rejected lines are in {rejects}."] if counts["rejected"] else []
    return Result(data, "\n".join([*lines, f"Wrote {out}. Next: misstep report {out}"]))


def rollout(arguments: Namespace) -> Result:
    """Collect graded episodes, for at most eval.max_tasks tasks."""
    if arguments.samples < 1:
        raise UserError("--samples must be 1 or more.")
    names = (Path(f"episodes-{n}.jsonl" if n > 1 else "episodes.jsonl") for n in count(1))
    out = _unused(arguments.out) if arguments.out else next(name for name in names if not name.exists())
    bundle = find_bundle(arguments.bundle) if arguments.bundle else None
    manifest = read_manifest(bundle) if bundle else None
    runner = sized_runner(arguments.config, arguments.overrides)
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
        if manifest.without_critic and config.strategy == "reflect":
            config.strategy = manifest.strategy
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


def _scores(episodes: Sequence[Episode], out: Path | None) -> Result:
    measures, rewards = measure(episodes), mean_rewards(episodes)
    lines = [
        terminal.table(("reward", "mean"), ((name, f"{mean:.3f}") for name, mean in rewards.items())),
        f"{len(episodes)} episodes, {summary.percent(measures['success'])} solved.",
    ]
    if measures["excluded"]:
        lines.append(f"{measures['excluded']} left out: {next(e.excluded for e in episodes if e.excluded)}")
    data = {"episodes": len(episodes), **measures, "rewards": rewards, "out": str(out) if out else None}
    return Result(data, "\n".join([*lines, *([f"Wrote {out}"] if out else [])]))
