"""`misstep run`: one goal, with a bundle."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from misstep.backends.endpoints import remote_policies
from misstep.bundle import MEMORY, Manifest, check_roles, read_manifest
from misstep.cli.terminal import printable
from misstep.config.reader import override, read_config
from misstep.config.schema import Config
from misstep.core.episode import PERSON, Episode, Messages, Turn
from misstep.core.errors import UserError
from misstep.core.protocols import Policy, Request
from misstep.core.routing import Routing
from misstep.core.task import Task
from misstep.envs.loading import load_environments
from misstep.rollouts.job import Job
from misstep.rollouts.loop import Loop
from misstep.rollouts.memory import Memory


class Person:
    """Whoever is at the terminal."""

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        [request] = requests
        print(printable(request.prompt[-1]["content"]), "(nothing to stop)", file=sys.stderr, flush=True)
        return [Turn(role=PERSON, prompt=request.prompt, text=sys.stdin.readline().strip())]

    def fits(self, prompt: Messages, max_tokens: int) -> bool:
        return True

    def length(self, prompt: Messages) -> int:
        return 0


def settings_for(manifest: Manifest, config_file: Path | None, overrides: Sequence[str]) -> Config:
    """Code to load and addresses to call come only from the user, never from a bundle."""
    config = manifest.as_config()
    config.strategy = "" if ":" in manifest.strategy else manifest.strategy
    if config_file:
        own = read_config(config_file)
        config.roles, config.hierarchy, config.memory = own.roles, own.hierarchy, own.memory
        config.mcp, config.allow_code = own.mcp, own.allow_code
        config.strategy = config.strategy or own.strategy
    config = override(config, overrides)
    if not config.strategy:
        raise UserError(
            f"This bundle was trained with your own strategy, {manifest.strategy}. "
            "Add strategy=path.py:name, or --config."
        )
    return config


def solve(bundle: Path, config: Config, task: Task, may_ask: bool) -> Episode:
    manifest = read_manifest(bundle)
    loop = Loop(config.strategy, config.agent, config.hierarchy.executors)
    local = [role for role in loop.strategy.roles if role not in config.roles]
    check_roles(bundle, manifest, local)
    environments = load_environments(config, "--env", repeats=False)
    environments.studied = {tool.name: tool for tool in manifest.tools}
    others: Mapping[str, Policy] = {**remote_policies(config), **({PERSON: Person()} if may_ask else {})}
    job = Job(task, calibration=manifest.calibration, routing=manifest.routing or Routing())
    memory = _memory(bundle, config) if loop.strategy.remembers else None
    if memory is not None:
        limits = config.agent.max_lessons, config.agent.lesson_window
        job = replace(job, lessons=memory.recall(task, *limits, own=True))

    async def run() -> Episode:
        async with environments.open(task) as env:
            if not local:
                return await loop.run(job, env, others)
            from misstep.backends.local import load_policies

            policies = load_policies(config, {role: bundle / role for role in local})
            return await loop.run(job, env, {**policies, **others})

    episode = asyncio.run(run())
    if memory is not None:
        memory.remember([episode])
    return episode


def _memory(bundle: Path, config: Config) -> Memory:
    """A new file starts from the bundle's lessons. The bundle's own is never written to."""
    memory = Memory(Path(config.memory.path) if config.memory.path else None)
    if not len(memory) and (bundle / MEMORY).exists():
        memory.load(bundle / MEMORY)
    return memory
