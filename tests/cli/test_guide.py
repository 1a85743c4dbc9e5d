import json
import re
import shlex
import subprocess
import sys

import pytest
from openai import OpenAI

from chats import result, user
from endpoint import endpoint
from misstep.data.run_split import read_split
from misstep.run_folder import RunFolder
from scenes import ROOT, TINY_CONFIG

pytestmark = pytest.mark.slow
URL, LARGE_URL = "http://127.0.0.1:8000/v1", "https://api.example.com/v1"


def lend_through(url):
    """Play a client's side of one conversation, and return the last reply."""
    client, messages = OpenAI(base_url=url, api_key="none"), [user("Ben would like to take Emma home.")]
    schemas = {"find_member": {"name": {}}, "lend_book": {"member": {}, "title": {}}}
    tools = [
        {"type": "function", "function": {"name": n, "parameters": {"properties": p}}}
        for n, p in schemas.items()
    ]
    while True:
        reply = (
            client.chat.completions.create(model="misstep", messages=messages, tools=tools).choices[0].message
        )
        if not reply.tool_calls:
            return reply.content
        messages += [reply, *(result(call.id, {"id": 2}) for call in reply.tool_calls)]


def test_the_guides_commands_lead_from_logs_to_a_served_hierarchy(cli, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/guide.md").read_text()
    init, *others, serve, retrain = (
        shlex.split(line)[1:] for line in re.findall(r"^misstep .*", guide, re.M)
    )
    cli(*init)
    config, logs = tmp_path / "demo/config.yaml", tmp_path / "demo/logs.jsonl"
    small = re.sub(r"rewards:\n.*\n.*\n|tasks: tasks.jsonl\n", "", TINY_CONFIG.format(model=tiny))
    own = re.findall(r"^(?:logs|roles|  large_planner):.*\n", config.read_text(), re.M)
    config.write_text(small.replace("max_steps: 4", "max_steps: 1") + "".join(own))
    logs.write_text("".join(logs.read_text().splitlines(keepends=True)[:24]))
    assert [words[0] for words in others if "error" not in cli(*words)] == ["check", "train", "run", "export"]

    old = RunFolder(tmp_path / "demo/run")
    money, page = old.results()["hierarchy"]["money"], old.report_file.read_text()
    assert [row["success"] for row in money.values()] == [1, 0, 1]
    assert money["large_alone"]["cost_per_million"] > 0 == money["small_alone"]["cost_per_million"]
    assert (
        page.index("cost of a million tasks") < page.index("replay of its logs") < page.index("Did training")
    )
    assert "its own runs score 100% here" in page

    with endpoint(lambda body: 'find_member("Ben")\nlend_book(2, "Emma")') as large:
        words = [word.replace(LARGE_URL, large.url) for word in serve[:-1]]
        command = [sys.executable, "-m", "misstep", *words, "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = json.loads(server.stdout.readline())["url"]
                exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1].replace(URL, url), {})
                assert capsys.readouterr().out.startswith("tool_calls")
                assert lend_through(url) == "Done."
            finally:
                server.terminate()

    results = cli(*retrain)
    before, after = read_split(old), read_split(RunFolder(tmp_path / "demo/run-next"))
    assert (len(after.train), after.test, after.dev) == (len(before.train) + 1, before.test, before.dev)
    assert f"{len(after.train)} solutions are taught" in cli.stderr
    assert (results["against"]["regressed"], [*results["against"]["arms"]]) == (False, ["new", "old"])

    served = tmp_path / "demo/served.jsonl"
    served.write_text(json.dumps(json.loads(served.read_text()) | {"turns": [], "attempts": []}))
    assert "finished every one of these by itself" in cli(*retrain)["error"]
