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

import httpx2
import pytest

from misstep.core.errors import UserError
from misstep.serve.journal import Answer, Journal, Submission
from misstep.serve.worker import Worker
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


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    Journal(place := str(tmp_path / "jobs.sqlite"))._entries.put_data("/version", b"2")
    with pytest.raises(UserError, match="Upgrade misstep"):
        Journal(place)
