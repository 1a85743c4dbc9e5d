"""Killing the worker again and again while it runs jobs on the shop. The last line printed is JSON."""

import argparse
import functools
import json
import os
import pickle
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx2
from serving import MISSTEP, server

from misstep import plugins, tool
from misstep.run_folder import RunFolder

ROOT = Path(__file__).resolve().parent.parent
Shop = plugins.load(f"{ROOT}/rollouts/shop.py:Shop", "env")
READS = {name for name, own in vars(Shop).items() if getattr(own, "__misstep_tool__", {}).get("read_only")}
TOOL_SECONDS = 0.1
"""Before a side effect, and again after it, so that kills land on both sides."""


class Durable(Shop):
    """Its state and a ledger of its side effects outlive the worker, in one file."""

    def reset(self, file: str, **setup: Any) -> None:
        super().reset(**setup)
        self.file, self.ledger = Path(file), []
        vars(self).update(pickle.loads(self.file.read_bytes()) if self.file.exists() else {})


def _ledgered(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Durable, **arguments: Any) -> Any:
        time.sleep(TOOL_SECONDS)
        result = method(self, **arguments)
        self.ledger.append({"tool": method.__name__, "result": result})
        (partial := self.file.with_suffix(".partial")).write_bytes(pickle.dumps(vars(self)))
        partial.replace(self.file)
        time.sleep(TOOL_SECONDS)
        return result

    return tool(call)  # The shop's own marks say idempotent, which would let a worker simply run it again.


for _name, _method in vars(Shop).items():
    if not _name.startswith("_") and _name not in {"reset", *READS}:
        setattr(Durable, _name, _ledgered(_method))


class Receiver(BaseHTTPRequestHandler):
    """It refuses one delivery in five."""

    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_taken = self.server.rng.random() >= 0.2
        self.server.events += [event] * is_taken
        self.send_response(200 if is_taken else 503)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def ledger_of(file: Path) -> list[dict[str, Any]]:
    return pickle.loads(file.read_bytes())["ledger"] if file.exists() else []


def effects_in(job: dict[str, Any]) -> list[str]:
    others = {"answer", "cannot", *READS}
    return [step["tool"] for step in job["steps"] if step["status"] == "ok" and step["tool"] not in others]


def measure(run: RunFolder, count: int, kills: int, folder: Path, hooks: Any) -> dict[str, Any]:
    host, config, rng = f"127.0.0.1:{hooks.server_port}", run.config(), random.Random(0)
    common = [run.path, "--env", f"{__file__}:Durable", f"serve.jobs={folder / 'jobs.sqlite'}"]
    common += [f"serve.webhook_hosts=['{host}']", "serve.lease_seconds=2"]
    tasks = list(plugins.load(config.eval_tasks, "eval_tasks")())[:count]
    with server(*common, "serve.workers=0", f"runtime.dtype={config.runtime.dtype}") as url:
        http, files = httpx2.Client(base_url=url, timeout=60), {}
        for number, task in enumerate(tasks):
            setup = task["setup"] | {"file": str(folder / f"{number}.state")}
            job = {"goal": task["goal"], "setup": setup, "webhook": f"http://{host}/"}
            files[http.post("jobs", json=job).json()["id"]] = Path(setup["file"])
        roles = [
            f"roles.{own}={{url: '{url}', model: {own}, trained: true}}" for own in ("planner", "critic")
        ]
        command, killed, asked, deadline = [*MISSTEP, "work", *common, *roles], 0, 0, time.time() + 1200

        def jobs() -> list[dict[str, Any]]:
            """It also plays the person, who looks in the ledger."""
            nonlocal asked
            found = [http.get(f"jobs/{key}").json() for key in files]
            for job in (job for job in found if job["state"] == "waiting"):
                new = ledger_of(files[job["id"]])[len(effects_in(job)) :]
                said = {"happened": bool(new), "result": new[0]["result"] if new else None}
                asked += "call" in job
                http.post(f"jobs/{job['id']}/answer", json=said if "call" in job else {"advice": ""})
            return found

        def effects() -> int:
            return sum(len(ledger_of(file)) for file in files.values())

        while killed < kills and time.time() < deadline:
            with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as worker:
                goal = effects() + rng.randint(1, 2 * count // kills)
                while effects() < goal and time.time() < deadline:
                    time.sleep(0.05)
                time.sleep(rng.random() * 2 * TOOL_SECONDS)
                worker.kill()
            killed += any(job["state"] != "done" for job in jobs())
        with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as worker:
            while time.time() < deadline and len(_announced(hooks)) < count:
                jobs()
                time.sleep(1)
            worker.kill()
        done = [job for job in jobs() if job["state"] == "done"]
    return {
        "jobs": count,
        "kills": killed,
        "done": len(done),
        "side_effects": effects(),
        "ledgers_that_differ": sum(
            effects_in(j) != [e["tool"] for e in ledger_of(files[j["id"]])] for j in done
        ),
        "handed_to_a_person": asked,
        "final_webhooks": len(_announced(hooks)),
    }


def _announced(hooks: Any) -> set[str]:
    return {event["id"] for event in hooks.events if event["state"] != "waiting"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    os.environ["MISSTEP_WEBHOOK_SECRET"] = "benchmark"
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver,
    ):
        receiver.events, receiver.rng = [], random.Random(0)
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        run = RunFolder.existing(arguments.run)
        print(json.dumps(measure(run, arguments.jobs, arguments.kills, Path(scratch), receiver)))
