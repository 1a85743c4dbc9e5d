import asyncio
import json

import pytest
import yaml
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

from misstep import Task
from misstep.config.reader import read_config
from misstep.envs.loading import load_environments
from served import listening


class Loan(BaseModel):
    member: int
    title: str


@pytest.fixture
def api(tmp_path, tiny, monkeypatch):
    app, seen = FastAPI(), []

    @app.get("/members/{name}", operation_id="find_member")
    def find(name: str, request: Request) -> list[Loan]:
        """Find a member's loans."""
        seen.append((name, request.headers.get("x-key")))
        if name != "Ben Ng":
            raise HTTPException(int(name) if name.isdigit() else 404, "nobody")
        return [Loan(member=2, title="Emma")]

    @app.post("/loans", operation_id="lend")
    def lend(loan: Loan):
        seen.append(loan.title)
        if loan.title == "Crash":
            raise HTTPException(500)

    monkeypatch.setenv("LIBRARY_KEY", "s3cret")
    (tmp_path / "api.yaml").write_text(yaml.safe_dump(app.openapi(), sort_keys=False).replace("'200'", "200"))
    tasks = ({"goal": f"Lend book {n}.", "solution": [f'lend(member=2, title="B{n}")']} for n in range(12))
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    with listening(app) as url:
        section = {
            "document": "api.yaml",
            "url": url,
            "api_key_env": "LIBRARY_KEY",
            "api_key_header": "X-Key",
        }
        config = {"model": tiny, "env": "openapi", "openapi": section, "tasks": "tasks.jsonl"}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        yield tmp_path / "config.yaml", seen


def test_operations_are_tools_and_each_status_is_read_for_what_it_means(api):
    path, seen = api
    names = ["Ben Ng", "Zed", "../loans?x", "429"]
    made = [
        *(("find_member", {"name": name}) for name in names),
        *(("lend", {"member": 2, "title": t}) for t in ("Dune", "Crash")),
    ]

    async def play():
        async with load_environments(read_config(path), repeats=False).open(Task(goal="Go.")) as env:
            return env.tools, [(await env.run([call]))[0] for call in made]

    tools, results = asyncio.run(play())
    assert [(tool.read_only, tool.required) for tool in tools.values()] == [
        (True, ["name"]),
        (False, ["member", "title"]),
    ]
    assert tools["find_member"].result_fields == ["[0].member", "[0].title"]
    assert [result.status for result in results] == ["ok", "error", "error", "down", "ok", "unknown"]
    assert results[0].result == [{"member": 2, "title": "Emma"}]
    assert seen == [("Ben Ng", "s3cret"), ("Zed", "s3cret"), ("429", "s3cret"), "Dune", "Crash"]


def test_no_change_is_made_for_training_until_the_config_allows_it(api, cli):
    path, seen = api
    assert "`lend`, are not GET" in cli("check", path)["error"]
    assert not seen
    assert cli("check", path, "allow_side_effects=true")["tools"] == 2
    assert "Did you mean `lend`" in cli("check", path, "openapi.operations=[lent]")["error"]


@pytest.mark.parametrize("text", ["swagger: '2.0'", "[1]", "a: [", "hello"])
def test_a_file_that_is_no_document_is_named(api, cli, text):
    path, _ = api
    path.with_name("api.yaml").write_text(text)
    assert "api.yaml" in cli("check", path)["error"]
