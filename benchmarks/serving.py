"""Whether a run on the shop does as well when it is served. The last line printed is JSON."""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

import misstep
from misstep import plugins
from misstep.bundle import read_manifest
from misstep.run_folder import RunFolder

MISSTEP = [sys.executable, "-m", "misstep"]
CLIENTS = 32
Solve = Callable[[str, Any], Awaitable[Any]]
"""From a goal and tools to the answer."""


@contextmanager
def server(*words: object) -> Iterator[str]:
    command = [*MISSTEP, "serve", *map(str, words), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


class Bench:
    def __init__(self, run: RunFolder, dtype: str | None, tasks: int | None) -> None:
        self.run, config = run, run.config()
        self.evaluated = list(misstep.read_episodes(run.episodes_file("eval-trained")))[:tasks]
        if any(step.fault for episode in self.evaluated for step in episode.steps):
            sys.exit("Its evaluation had faults, and clients meet none. Evaluate a copy with faults={}.")
        self.dtype = f"runtime.dtype={dtype or config.runtime.dtype}"
        self.shop, self.check = plugins.load(config.env, "env"), plugins.load(config.checker, "checker")
        fields = {"name", "description", "parameters"}
        tools = read_manifest(run.bundle).tools
        self.tools = [{"type": "function", "function": tool.model_dump(include=fields)} for tool in tools]
        self.latencies: list[float] = []
        self.runner = asyncio.Runner()

    def play(self, solve: Solve, clients: int = CLIENTS, count: int | None = None) -> dict[str, Any]:
        episodes, self.latencies, seconds = self.evaluated[:count], [], []

        async def one(episode: misstep.Episode, room: asyncio.Semaphore) -> bool:
            async with room:
                (shop := self.shop()).reset(**episode.task.setup)
                start = time.perf_counter()
                answer = await solve(episode.task.goal, shop)
                seconds.append(time.perf_counter() - start)
                return all(self.check(episode.task, shop, answer).values())

        async def every() -> list[bool]:
            room = asyncio.Semaphore(clients)
            return await asyncio.gather(*(one(episode, room) for episode in episodes))

        start = time.perf_counter()
        solved = self.runner.run(every())
        found = {
            "n": len(solved),
            "success": sum(solved) / len(solved),
            "evaluated": sum(e.success for e in episodes) / len(solved),
            "differ": sum(own != e.success for own, e in zip(solved, episodes, strict=True)),
            "tasks_per_second": round(len(solved) / (time.perf_counter() - start), 2),
            "task_seconds": _spread(seconds),
        }
        found |= {"request_seconds": _spread(self.latencies)} if self.latencies else {}
        print(found, file=sys.stderr, flush=True)
        return found

    def over_http(self, url: str, stream: bool) -> Solve:
        client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)

        async def ask(messages: list[Any]) -> tuple[Any, Any]:
            given = {"model": "misstep", "messages": messages, "tools": self.tools}
            reply = await client.chat.completions.create(**given, stream=stream)
            if not stream:
                return reply.choices[0].message, getattr(reply, "misstep", None)
            state = ChatCompletionStreamState()
            async for chunk in reply:
                state.handle_chunk(chunk)
            return state.current_completion_snapshot.choices[0].message, getattr(chunk, "misstep", None)

        async def solve(goal: str, shop: Any) -> Any:
            messages: list[Any] = [{"role": "user", "content": goal}]
            while True:
                start = time.perf_counter()
                message, outcome = await ask(messages)
                self.latencies.append(time.perf_counter() - start)
                if not message.tool_calls:
                    return misstep.Cannot(outcome["answer"]) if outcome["declined"] else outcome["answer"]
                messages.append(message.model_dump(exclude_none=True))
                for call in message.tool_calls:
                    try:
                        seen = getattr(shop, call.function.name)(**json.loads(call.function.arguments))
                    except Exception as error:
                        seen = {"error": str(error)}
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(seen)})

        return solve

    def chat(self) -> dict[str, Any]:
        with server(self.run.path, self.dtype) as url:
            self.play(self.over_http(url, False), 1, 2)  # The adapters are merged on first use.
            return {"plain": self.play(self.over_http(url, False))}

    def streamed(self) -> dict[str, Any]:
        with server(self.run.path, self.dtype) as url:
            self.play(self.over_http(url, True), 1, 2)
            return {"streamed": self.play(self.over_http(url, True))}

    def alone(self) -> dict[str, Any]:
        """Each of these has a new server, which has seen none of the prompts."""
        with server(self.run.path, self.dtype) as url:
            self.play(self.over_http(url, False), 1, 2)
            return {"alone": self.play(self.over_http(url, False), 1)}

    def graph(self) -> dict[str, Any]:
        graph = misstep.load(self.run.path, self.dtype).graph().compile()

        async def solve(goal: str, shop: Any) -> Any:
            state = await graph.ainvoke({"goal": goal}, {"configurable": {"tools": shop}})
            return misstep.Cannot(state["answer"]) if state["declined"] else state["answer"]

        return {"graph": self.play(solve)}

    def llama(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
            port, out = free.getsockname()[1], Path(folder, "out")
            free.close()
            said = subprocess.check_output(
                [*MISSTEP, "export", self.run.path, out, "--format", "gguf", "--json"]
            )
            command = json.loads(said)["commands"]["llama-server"].split()
            command += [
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
                "-np",
                "8",
                "-c",
                "16384",
                "--log-disable",
            ]
            with subprocess.Popen(command) as process:
                try:
                    url = f"http://127.0.0.1:{port}/v1"
                    openai.OpenAI(base_url=url, api_key="none", max_retries=12).models.list()
                    own = {"url": url, "model": "any", "trained": True}
                    roles = {
                        role: own | {"extra_body": {"lora": [{"id": number, "scale": 1}]}}
                        for number, role in enumerate(("planner", "critic"))
                    }
                    pair = misstep.load(out, f"roles={json.dumps(roles)}")

                    async def solve(goal: str, shop: Any) -> Any:
                        return (await pair.asolve(goal, shop)).answer

                    return {"llama": self.play(solve)}
                finally:
                    process.terminate()


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median": round(median(seconds), 3), "p95": round(quantiles(seconds, n=20)[-1], 3)}


if __name__ == "__main__":
    ways = ["chat", "streamed", "alone", "graph", "llama"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the run's")
    parser.add_argument("--tasks", type=int, help="default: all that were evaluated")
    arguments = parser.parse_args()
    context = Bench(RunFolder.existing(arguments.run), arguments.dtype, arguments.tasks)
    print(json.dumps({key: own for way in arguments.ways for key, own in getattr(context, way)().items()}))
