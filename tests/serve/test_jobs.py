import asyncio
import hashlib
import hmac
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

import misstep
from endpoint import endpoint
from misstep.agents.agent import Agent
from misstep.core.errors import UserError
from misstep.serve.journal import Answer, Journal, Submission
from misstep.serve.worker import Worker
from misstep.types.protocols import Unavailable
from scenes import SOLVED, failed
from served import library, scripted_roles, serving, until

pytestmark = pytest.mark.slow

LEDGER = """
import os, pathlib, signal
from misstep import tool

HERE = pathlib.Path(__file__).parent

def _note(name):
    with (HERE / "calls.txt").open("a") as file:
        file.write(name + "\\n")
    if (HERE / f"die in {name}").exists():
        (HERE / f"die in {name}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)

@tool(read_only=True)
def find_member(name: str):
    _note("find")
    return {"id": 2}

def lend_book(member: int, title: str):
    _note("lend")
"""


@contextmanager
def receiver(*statuses):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append(
                (self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(statuses[min(len(server.seen), len(statuses)) - 1])
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def jobs(load, tmp_path, monkeypatch):
    monkeypatch.setenv("MISSTEP_WEBHOOK_SECRET", "hush")

    @contextmanager
    def start(tools, *overrides):
        runtime = load(f"serve.jobs={tmp_path / 'jobs.sqlite'}", *overrides)._runtime
        with (
            serving(runtime, worker=Worker(runtime, runtime.environments(tools))) as client,
            httpx2.Client(base_url=str(client.base_url)) as http,
        ):
            yield http

    return start


def settled(http, job, *states):
    return until(lambda: (own := http.get(f"jobs/{job['id']}").json())["state"] in states and own)


def test_a_job_runs_and_its_signed_webhook_is_tried_until_accepted_and_follows_no_redirect(jobs):
    with receiver(307, 200) as hook, jobs(tools := library(), f"serve.webhook_hosts=['{hook.host}']") as http:
        job = http.post("jobs", json={"goal": "Lend Dune to ben.", "webhook": f"http://{hook.host}/x"}).json()
        assert (settled(http, job, "done")["answer"], tools.loans) == ("Lent to Ben.", {"Dune": "Ben"})
        until(lambda: len(hook.seen) == 2)
    path, headers, body = hook.seen[1]
    signed = f"{headers['Misstep-Id']}.{headers['Misstep-Timestamp']}.".encode() + body
    assert headers["Misstep-Signature"] == hmac.new(b"hush", signed, hashlib.sha256).hexdigest()
    assert (path, json.loads(body)["id"], hook.seen[0][1]["Misstep-Id"]) == (
        "/x",
        job["id"],
        headers["Misstep-Id"],
    )


def test_a_webhook_goes_only_to_an_allowed_host(jobs):
    with (
        receiver(200) as good,
        receiver(200) as bad,
        jobs(library(), f"serve.webhook_hosts=['{good.host}']") as http,
    ):
        for url in (
            f"http://{bad.host}/",
            f"http://{good.host}@{bad.host}/",
            f"ftp://{good.host}/",
            "nonsense",
        ):
            assert http.post("jobs", json={"goal": "Lend Dune to Ben.", "webhook": url}).status_code == 400
        assert http.get("jobs/job_0").status_code == 404
    assert not bad.seen


def test_a_stuck_job_waits_for_advice_or_is_cancelled(jobs, model):
    with jobs(library()) as http:
        advised, dropped = (http.post("jobs", json={"goal": "Lend Dune to nobody."}).json() for _ in "ab")
        assert all("who is that?" in settled(http, job, "waiting")["question"] for job in (advised, dropped))
        assert http.post(f"jobs/{advised['id']}/answer", json={}).status_code == 400
        http.post(f"jobs/{advised['id']}/answer", json={"advice": "try a capital"})
        http.post(f"jobs/{dropped['id']}/cancel")
        assert settled(http, advised, "done", "waiting")["steps"][1]["arguments"] == {"name": "Nobody"}
        assert len(settled(http, dropped, "cancelled")["steps"]) == 1
        assert http.post(f"jobs/{dropped['id']}/answer", json={"advice": "x"}).status_code == 409


def test_a_job_that_is_cancelled_in_the_queue_never_runs_and_too_many_are_refused(jobs):
    with jobs(tools := library(), "serve.workers=0", "serve.max_jobs=1") as http:
        job = http.post("jobs", json={"goal": "Lend Dune to Ben."}).json()
        assert http.post("jobs", json={"goal": "Lend Emma to Ben."}).status_code == 429
        http.post(f"jobs/{job['id']}/cancel")
    with jobs(tools) as http:
        assert (settled(http, job, "cancelled", "done")["state"], tools.loans) == ("cancelled", {})


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "jobs.sqlite")
        return
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as server:
        next(line for line in server.stdout if "Ready to accept" in line)
        yield f"redis://127.0.0.1:{port}"
        server.kill()


@pytest.mark.skipif(os.name != "posix", reason="kills with SIGKILL")
@pytest.mark.parametrize(("happened", "lends"), [(True, 1), (False, 2)])
def test_after_a_kill_a_read_runs_again_and_a_side_effect_goes_to_a_person(
    finished_run, model, store, tmp_path, happened, lends
):
    (tmp_path / "ledger.py").write_text(LEDGER)
    for name in ("find", "lend"):
        (tmp_path / f"die in {name}").touch()
    journal = Journal(store)
    job = journal.submit(Submission(goal="Lend Dune to Ben."))
    command = [sys.executable, "-m", "misstep", "work", finished_run, "--env", tmp_path / "ledger.py"]
    command += [*scripted_roles(model), f"serve.jobs={store}", "serve.lease_seconds=1"]
    assert [subprocess.call(command, timeout=60) for _ in "ab"] == [-9, -9]
    with subprocess.Popen(command) as worker:
        try:
            until(lambda: journal.view(job)["state"] == "waiting")
            assert journal.view(job)["call"] == {
                "tool": "lend_book",
                "arguments": {"member": 2, "title": "Dune"},
            }
            assert journal.answer(job, Answer(happened=happened))
            until(lambda: journal.view(job)["state"] == "done")
        finally:
            worker.kill()
    assert (tmp_path / "calls.txt").read_text().split() == ["find", "find", *["lend"] * lends]
    assert len(model.requests) == 3


def test_workers_of_other_tools_leave_a_job_alone_and_the_store_is_private(store):
    ours, theirs = Journal(store, "ours"), Journal(store, "theirs")
    job = ours.submit(Submission(goal="g"))
    theirs.sweep()
    assert (theirs.take(9), theirs.has(job), ours.take(9)) == (None, False, (job, 0))
    assert "://" in store or not any(
        file.stat().st_mode & 0o077 for file in Path(store).parent.glob("jobs.*")
    )


TILL = """
import dataclasses, os, pathlib, time
HERE = pathlib.Path(__file__).parent

@dataclasses.dataclass
class Account:
    balance: int = 100

def reset():
    global account
    account = {account}

def withdraw(amount: int):
    (HERE / "withdrawn").open("a").write("x")
    while (HERE / "wait").exists():
        time.sleep(0.01)
    account{field} -= amount

def balance():
    return account{field}
"""
PLAIN, RECORD = (
    TILL.format(account="{1: 100}", field="[1]"),
    TILL.format(account="Account()", field=".balance"),
)


def teller(body):
    """Withdraws, hands over to a person, and then reads the balance."""
    system, user = (message["content"] for message in body["messages"])
    if "\nTools:" in system:
        return "2. balance()\n3. answer($2)" if "go on" in user else "1. withdraw(30)"
    return "withdraw" if " -> " not in user else SOLVED if "answer(" in user else failed("escalate")


@pytest.mark.parametrize(
    ("code", "restarts", "answer"), [(RECORD, False, 70), (PLAIN, True, 70), (RECORD, True, None)], ids="abc"
)
def test_an_advised_job_goes_on_from_the_state_that_it_left_or_stops(
    finished_run, tmp_path, code, restarts, answer
):
    (tools := tmp_path / "till.py").write_text(code)

    async def work(worker, *states):
        task = asyncio.create_task(worker.run())
        for state in states:
            while worker.journal.view(job)["state"] not in (state, "failed"):
                await asyncio.sleep(0.01)
            worker.journal.answer(job, Answer(advice="go on"))
        worker.stop()
        await task

    with endpoint(teller) as model:
        runtime = misstep.load(finished_run, *scripted_roles(model), f"serve.jobs={tmp_path / 'j'}")._runtime
        workers = [Worker(runtime, runtime.environments(str(tools))) for _ in "ab"]
        job = workers[0].journal.submit(Submission(goal="Take 30, and say what is left."))
        for worker, states in zip(
            workers, [["waiting"], ["done"]] if restarts else [["waiting", "done"]], strict=False
        ):
            asyncio.run(work(worker, *states))
    ended = workers[0].journal.view(job)
    assert (ended.get("answer"), (tmp_path / "withdrawn").read_text()) == (answer, "x")
    assert ended["steps"][0]["arguments"] == {"amount": 30}
    assert answer or "`account` was lost" in ended["error"]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGTERM")
@pytest.mark.parametrize("command", [["work"], ["serve", "--port", "0"]])
def test_sigterm_lets_a_running_job_finish(finished_run, tmp_path, command):
    (tmp_path / "till.py").write_text(PLAIN)
    (tmp_path / "wait").touch()
    journal = Journal(str(tmp_path / "misstep-jobs.sqlite"))
    job = journal.submit(Submission(goal="Take 30."))
    with endpoint(teller) as model:
        words = [
            sys.executable,
            "-m",
            "misstep",
            *command,
            finished_run,
            "--env",
            "till.py",
            *scripted_roles(model),
        ]
        with subprocess.Popen(words, cwd=tmp_path) as worker:
            try:
                until((tmp_path / "withdrawn").exists)
                if "serve" in command:
                    second = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
                    assert "Another server in this folder" in second.stderr
                worker.terminate()
                with pytest.raises(subprocess.TimeoutExpired):
                    worker.wait(1)
                (tmp_path / "wait").unlink()
                worker.wait(60)
            finally:
                worker.kill()
    assert [step["status"] for step in journal.view(job)["steps"]] == ["ok"]


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    Journal(place := str(tmp_path / "jobs.sqlite"))._entries.put_data("/version", b"2")
    with pytest.raises(UserError, match="Upgrade misstep"):
        Journal(place)


def test_a_job_that_fails_shows_the_steps_that_it_took(jobs, model, monkeypatch):
    async def down(*_):
        raise Unavailable("the critic is away")

    monkeypatch.setattr(Agent, "critique", down)
    with jobs(library()) as http:
        job = settled(http, http.post("jobs", json={"goal": "Lend Dune to Ben."}).json(), "failed")
    assert ([step["tool"] for step in job["steps"]][:2], "away" in job["error"]) == (
        ["find_member", "lend_book"],
        True,
    )
