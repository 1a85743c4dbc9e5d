"""A WorkBench run behind `misstep serve`. The last line printed is JSON.

It measures what the Agents SDK solves, how soon each turn's reply begins, and what shadow mode adds.
"""

import argparse
import asyncio
import json
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import agents
import openai
from serving import server

import misstep
from misstep import plugins
from misstep.bundle import read_manifest
from misstep.core.values import as_data
from misstep.run_folder import RunFolder

TURNS, CONVERSATIONS, PROBES = 5, 4, 21


class Bench:
    def __init__(self, run: RunFolder, tasks: int | None) -> None:
        config, self.run = run.config(), run
        self.evaluated = list(misstep.read_episodes(run.episodes_file("eval-trained")))[:tasks]
        self.office, self.check = plugins.load(config.env, "env"), plugins.load(config.checker, "checker")
        self.tools = {tool.name: tool for tool in read_manifest(run.bundle).tools}
        fields = {"name", "description", "parameters"}
        self.schemas = [
            {"type": "function", "function": t.model_dump(include=fields)} for t in self.tools.values()
        ]

    def through_sdk(self, url: str) -> dict[str, Any]:
        async def one(task: misstep.Task) -> bool:
            (office := self.office()).reset()

            def offered(name: str) -> agents.FunctionTool:
                async def invoke(_: Any, arguments: str) -> Any:
                    try:
                        return as_data(getattr(office, name).func(**json.loads(arguments)))
                    except Exception as error:
                        return f"Error: {error}"

                tool = self.tools[name]
                return agents.FunctionTool(
                    name, tool.description, tool.parameters, invoke, strict_json_schema=False
                )

            agent = agents.Agent("office", model="misstep", tools=[*map(offered, task.tools or self.tools)])
            await agents.Runner.run(agent, task.goal, max_turns=50)
            return self.check(task, office, None)

        async def every() -> list[bool]:
            agents.set_tracing_disabled(True)
            agents.set_default_openai_client(openai.AsyncOpenAI(base_url=url, api_key="none", timeout=3600))
            return await asyncio.gather(*(one(episode.task) for episode in self.evaluated))

        solved = asyncio.run(every())
        differ = sum(own != episode.success for own, episode in zip(solved, self.evaluated, strict=True))
        return {
            "n": len(solved),
            "solved": sum(solved),
            "evaluated": sum(e.success for e in self.evaluated),
            "differ": differ,
        }

    def first_tokens(self, url: str) -> list[float]:
        """Return the median seconds to each turn's first token, with all tools and scripted replies."""
        client, seconds = openai.OpenAI(base_url=url, api_key="none"), [[] for _ in range(TURNS)]
        for number in range(CONVERSATIONS):
            messages: list[Any] = []
            for times, episode in zip(seconds, self.evaluated[number::CONVERSATIONS], strict=False):
                messages.append({"role": "user", "content": episode.task.goal})
                start = time.perf_counter()
                client.chat.completions.create(
                    model="misstep", messages=messages, tools=self.schemas, max_tokens=1
                )
                times.append(time.perf_counter() - start)
                messages.append({"role": "assistant", "content": "Done. " * 40})
        return [round(median(times), 3) for times in seconds]

    def shadow_delay(self) -> dict[str, float]:
        """Return the milliseconds that shadow mode adds, with its pair at work, to an instant reply."""

        def timed(client: openai.OpenAI, goal: str) -> float:
            start = time.perf_counter()
            client.chat.completions.create(
                model="any", messages=[{"role": "user", "content": goal}], tools=self.schemas
            )
            return 1000 * (time.perf_counter() - start)

        with HTTPServer(("127.0.0.1", 0), Instant) as present, tempfile.TemporaryDirectory() as scratch:
            threading.Thread(target=present.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{present.server_port}/v1"
            with server(self.run.path, "--shadow", url, f"serve.record={scratch}/shadow.jsonl") as shadow:
                direct, through = (openai.OpenAI(base_url=base, api_key="none") for base in (url, shadow))
                added = []
                for episode in self.evaluated[:PROBES]:
                    added.append(timed(through, episode.task.goal) - timed(direct, episode.task.goal))
                    time.sleep(0.5)
        return {"median": round(median(added), 1), "p95": round(quantiles(added[1:], n=20)[-1], 1)}


class Instant(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"choices": [{"message": {"role": "assistant", "content": "Done."}}]}')

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--tasks", type=int, help="default: all that were evaluated")
    arguments = parser.parse_args()
    bench = Bench(RunFolder.existing(arguments.run), arguments.tasks)
    with server(arguments.run) as address:
        found = {"first_token_seconds": bench.first_tokens(address), "agents_sdk": bench.through_sdk(address)}
    print(json.dumps(found | {"shadow_ms": bench.shadow_delay()}))
