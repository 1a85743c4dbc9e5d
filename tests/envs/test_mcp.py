import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from misstep.agents.spec import scripted
from misstep.config.reader import read_config
from misstep.rollouts.broken import tools_of
from misstep.rollouts.runner import RolloutRunner
from misstep.types.task import Task
from scenes import ROOT, play

pytestmark = pytest.mark.slow

CONFIG, SERVER = ROOT / "configs/mcp.yaml", ROOT / "rollouts/home_server.py"
PAGED = """
import os, time
import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["text", "crash", "hang"]

async def listed(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    tool = types.Tool(name=NAMES[page], input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page < 2 else None)

async def called(context, params):
    if params.name == "crash":
        os._exit(1)
    if params.name == "hang":
        await anyio.sleep(600)
    return types.CallToolResult(content=[types.TextContent(type="text", text='{"id": 7}')])

async def main():
    server = Server("paged", on_list_tools=listed, on_call_tool=called)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""


def home(*overrides):
    return RolloutRunner(read_config(CONFIG, overrides))


def kill_servers():
    found = [
        p
        for p in psutil.Process().children()
        if p.status() != "zombie" and SERVER.name in " ".join(p.cmdline())
    ]
    for process in found:
        process.kill()
    return len(found)


def solutions(runner, count):
    return runner.run([scripted(task, "\n".join(task.solution)) for task in runner.splits.train[:count]], {})


def test_hints_schemas_errors_and_structured_results_come_through():
    runner = home()
    task = next(task for task in runner.splits.train if task.goal.startswith("Shut"))
    tools = tools_of(runner, task)
    assert list(tools) == ["rooms.find", "set-light", "set-heat", "set-window"]
    assert (tools["rooms.find"].read_only, tools["set-heat"].idempotent) == (True, True)
    assert tools["rooms.find"].result_fields == ["id", "degrees"]
    steps = play(runner, task, f"{task.solution[0]}\nset-heat($1.id, 20)").steps
    assert (steps[0].result["degrees"], steps[1].status, steps[1].error) == (
        18,
        "error",
        "the window is open",
    )


def test_episodes_that_share_a_server_never_see_each_others_state():
    runner = home()
    assert all(episode.success for episode in solutions(runner, 24))
    assert not play(runner, runner.splits.train[0], runner.splits.train[0].solution[0]).success


def test_a_server_with_side_effects_and_no_reset_is_refused(cli):
    assert "`mcp.allow_side_effects: true`" in cli("check", CONFIG, "mcp.reset_tool=null")["error"]


def test_a_server_that_will_not_start_is_reported_with_its_last_words(cli):
    error = cli("check", CONFIG, "mcp.command=[python, -c, 'import nothing_here']")["error"]
    assert "nothing_here" in error and "`mcp.command`" in error


def test_pages_are_followed_and_a_call_that_was_cut_off_is_never_repeated(tmp_path):
    (tmp_path / "paged.py").write_text(PAGED)
    own = f"mcp={{command: [python, {tmp_path / 'paged.py'}], allow_side_effects: true}}"
    runner, task = home(own, "agent.tool_timeout=2"), Task(goal="g", answer=1)
    assert list(tools_of(runner, task)) == ["text", "crash", "hang"]
    assert [play(runner, task, call).steps[0].status for call in ("crash()", "hang()")] == ["unknown"] * 2
    assert play(runner, task, "text()").steps[0].result == {"id": 7}


@contextmanager
def http_server(port):
    with subprocess.Popen([sys.executable, SERVER, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not any(
                own.status == "LISTEN" for own in psutil.Process(process.pid).net_connections()
            ):
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def test_a_server_over_http_may_restart():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["mcp.command=null", f"mcp.url=http://127.0.0.1:{port}/mcp", "mcp.restart_seconds=0"]
    with http_server(port):
        runner = home(*words)
        assert all(episode.success for episode in solutions(runner, 3))
    assert all(episode.excluded for episode in solutions(runner, 1))
    with http_server(port):
        assert all(episode.success for episode in solutions(runner, 3))


@pytest.mark.skipif(sys.platform == "win32", reason="finds the server among child processes")
def test_training_survives_the_server_dying_in_the_middle_of_episodes(cli, project, tmp_path, monkeypatch):
    from misstep.envs.mcp_sessions import Session

    rows = (task.model_dump(exclude_defaults=True) for task in home().splits.train[:12])
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    call_tool, kills = Session.call_tool, []

    def dying(session, name, arguments):
        if session._changes and len(kills) < 2 and (tmp_path / "run/checkpoint-0").exists():
            kills.append(kill_servers())
        return call_tool(session, name, arguments)

    monkeypatch.setattr(Session, "call_tool", dying)
    own = f"mcp={{command: [python, {SERVER}], reset_tool: reset, state_tool: state}}"
    words = ["env=mcp", own, f"tasks={tmp_path / 't.jsonl'}", f"output_dir={tmp_path / 'run'}"]
    results = cli("train", project, *words, "train.max_steps=2", "train.tasks_per_step=8")
    assert any(kills) and not any(arm["excluded"] for arm in results["arms"].values())
    assert "left out" not in cli.stderr


@pytest.mark.parametrize(("code", "status"), [(401, "down"), (429, "down"), (503, "down"), (500, "unknown")])
def test_an_http_failure_is_not_blamed_on_the_agent(code, status):
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "serverInfo": {"name": "", "version": ""},
        },
        "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method = asked["method"]
            reply = (
                {"result": results[method]}
                if method in results
                else {"error": {"code": -32601, "message": "no"}}
            )
            paid.extend([1] * (method == "tools/call"))
            self.send_response(code if method == "tools/call" else 200 if "id" in asked else 202)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": asked.get("id"), **reply}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        paid = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mcp = f"mcp={{url: 'http://127.0.0.1:{server.server_port}/', allow_side_effects: true}}"
        runner = RolloutRunner(read_config(CONFIG, [mcp, "format=plan"]))
        [step] = play(runner, Task(goal="g", answer=1), "pay()").steps
        server.shutdown()
    assert (step.status, step.outcome, paid) == (status, "faulted", [1])
