"""Rollouts with and without a teacher, on the pass/fail shop. The last line printed is JSON.

The teacher is a script behind an OpenAI endpoint on loopback. It knows each training task's solution, and
makes the next call of it that the conversation lacks. No real model is as good, and its prices are made up.
"""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from warm_branches import PLANNER_ALONE, branch, warm_start
from workloads import ROOT

from misstep import plugins
from misstep.core.keys import digest
from misstep.rollouts.metrics import measure
from misstep.train.context import TrainContext
from misstep.train.pipeline import training
from misstep.types.plan import parse_plan

CONFIG = ROOT / "configs" / "pass-fail.yaml"
COUNTED = ("rollouts", "search_rollouts", "teacher/rollouts")
TASKS = plugins.load(f"{ROOT}/rollouts/shop_tasks.py:generate", "tasks")("train", 600)
SOLUTIONS = {task["goal"]: parse_plan("\n".join(task.get("solution", []))) for task in TASKS}


def next_message(request: dict[str, Any]) -> dict[str, Any]:
    messages = request["messages"]
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.get("tools", [])}
    made = (call["function"] for message in messages for call in message.get("tool_calls", []))
    results = (message["content"] for message in messages if message["role"] == "tool")
    seen = {digest(call["name"], json.loads(call["arguments"])): next(results) for call in made}
    found: dict[int, Any] = {}
    for call in SOLUTIONS.get(next(m["content"] for m in messages if m["role"] == "user"), []):
        if call.tool not in tools:
            break
        values = call.with_references(lambda reference: reference.follow(found)).args
        arguments = dict(zip(tools[call.tool]["properties"], values, strict=False))
        if (result := seen.get(digest(call.tool, arguments))) is None:
            function = {"name": call.tool, "arguments": json.dumps(arguments)}
            return {"content": "Next:", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        found[call.number] = int(result) if result.isdigit() else result
    return {"content": "Done." if found else "I cannot do that."}


class Expert(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant"} | next_message(request),
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_: Any) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", type=int, nargs="*", default=[20], help="RL steps of runs with no teacher")
    parser.add_argument("--taught", type=int, nargs="*", default=[10, 18], help="RL steps with one")
    parser.add_argument("--budget", type=float, default=3.0)
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="a config override")
    arguments = parser.parse_args()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Expert)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    role = {
        "url": f"http://127.0.0.1:{server.server_port}/v1",
        "model": "script",
        "input_price": 3,
        "output_price": 15,
    }
    hired = [f"roles.large_planner={json.dumps(role)}", f"train.teacher_budget={arguments.budget}"]
    settings, rows = [*PLANNER_ALONE, *arguments.set], {}
    *_, warm = warm_start(CONFIG, settings)
    for name, lengths, own in (("alone", arguments.alone, []), ("taught", arguments.taught, hired)):
        for steps in lengths:
            overrides = [*settings, *own, f"train.max_steps={steps}"]
            runner, findings, run = branch(warm, CONFIG, overrides, f"{name}-{steps}")
            with training(context := TrainContext(runner), findings, run):
                tested = measure(context.run(runner.test_specs(), title=f"test: {run.path.name}"))
            lines = [line for line in run.metrics() if line["stage"] == "rl"]
            rows[run.path.name] = {key: tested[key] for key in ("success", "ci95")} | {
                "rollouts": sum(line.get(key, 0) for line in lines for key in COUNTED),
                "seconds": sum(line["seconds"] for line in lines),
                **{key: lines[-1].get(f"teacher/{key}", 0) for key in ("calls", "spent")},
            }
            print(run.path.name, rows[run.path.name], flush=True)
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
