"""The commands that put a bundle to work."""

import asyncio
import json
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from filelock import FileLock, Timeout

from misstep.bundle import find_bundle, read_manifest
from misstep.cli import terminal
from misstep.cli.commands import Result
from misstep.config.api_keys import api_key
from misstep.config.schema import Config, Serve
from misstep.core.errors import UserError
from misstep.data.config_secrets import check_whole
from misstep.envs.classes import Environments
from misstep.envs.loading import load_environments
from misstep.serve.pair import Runtime, settings_for, task_for
from misstep.types.episode import PERSON, Episode, Turn
from misstep.types.protocols import Boundless, Request
from misstep.types.task import Cannot


class Person(Boundless):
    """This policy asks whoever is at the terminal."""

    async def complete(self, requests: Sequence[Request]) -> list[Turn]:
        [request] = requests
        question = terminal.printable(request.prompt[-1]["content"])
        print(question, "(nothing to stop)", file=sys.stderr, flush=True)
        return [Turn(role=PERSON, prompt=request.prompt, text=sys.stdin.readline().strip())]


def run(arguments: Namespace) -> Result:
    """Solve one goal with a bundle, showing each step."""
    config = _settings(arguments)
    task = task_for(arguments.goal, _json_object(arguments.setup), arguments.tag)
    task.place, environments = "--setup", _tools(config)

    async def solve() -> Episode:
        async with environments.open(task) as env:  # First, since it fails sooner than a model loads.
            runtime = Runtime(find_bundle(arguments.bundle), config)
            people = {PERSON: Person()} if arguments.ask else {}
            return await runtime.run(runtime.spec(task), env, {**runtime.policies, **people})

    environments.studied = {tool.name: tool for tool in read_manifest(find_bundle(arguments.bundle)).tools}
    episode = asyncio.run(solve())
    outcome = {
        "answer": episode.answer,
        "declined": isinstance(episode.answer, Cannot),
        "status": episode.status,
    }
    return Result(episode.model_dump(mode="json") | outcome, terminal.trace(episode))


def serve(arguments: Namespace) -> None:
    """Serve a bundle behind OpenAI's and Anthropic's APIs and, with --env, run background jobs."""
    import uvicorn

    from misstep.serve.app import create_app, is_loopback
    from misstep.serve.shadow import Shadow, upstream

    config, host = _settings(arguments), arguments.host
    if arguments.shadow is not None:
        upstream(arguments.shadow)
        if arguments.env:
            raise UserError("--shadow runs no tool. Leave out --env.")
    key = api_key(config.serve.api_key_env, "serve")
    if not key and not is_loopback(host):
        raise UserError(
            f"Serving on {host} needs an API key. Put one in a variable, and add serve.api_key_env=NAME."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, arguments.port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}:{arguments.port} ({error}). Choose another --port."
        ) from None
    with listener, ExitStack() as held:
        # Headers and body are written apart, and would otherwise wait 40 ms for each other.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        runtime, worker = _started(arguments, config)
        if worker and config.serve.jobs == Serve().jobs:
            held.enter_context(_only_server(worker.tools))
        app = create_app(
            runtime, key, worker, Shadow(runtime, arguments.shadow) if arguments.shadow else None
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        print(f"Serving at {url}", file=sys.stderr, flush=True)
        if arguments.json:
            print(json.dumps({"url": url}), file=sys.__stdout__, flush=True)
        settings = uvicorn.Config(app, log_level="warning")
        uvicorn.Server(settings).run([listener])


def work(arguments: Namespace) -> None:
    """Run background jobs from the queue of a `misstep serve`."""
    _, worker = _started(arguments, _settings(arguments))
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    print("Waiting for jobs.", file=sys.stderr, flush=True)
    asyncio.run(worker.run())


def _only_server(tools: str) -> AbstractContextManager[Any]:
    """Lock the default store's queue. The same file of tools may be set up otherwise in a second server."""
    try:
        return FileLock(f".{Serve().jobs}.{tools}.lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            "Another server in this folder runs jobs on the same tools, and each would take the other's. Add "
            f"serve.jobs=FILE to keep them apart, or serve.jobs=./{Serve().jobs} to share them."
        ) from None


def _started(arguments: Namespace, config: Config) -> tuple[Runtime, Any]:
    from misstep.serve.worker import Worker

    environments = _tools(config) if arguments.env else None
    runtime = Runtime(find_bundle(arguments.bundle), config)
    if environments:
        environments.studied = runtime.known
    return runtime, Worker(runtime, environments) if environments else None


def _settings(arguments: Namespace) -> Config:
    config = settings_for(read_manifest(find_bundle(arguments.bundle)), arguments.config, arguments.overrides)
    config.env = arguments.env or ""
    check_whole(config, "roles", *(("mcp", "serve") if config.env else ()))
    return config


def _tools(config: Config) -> Environments:
    return load_environments(config, "--env", repeats=False)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UserError("""--setup is not a JSON object. Write it as --setup '{"name": "value"}'.""")
    return value
