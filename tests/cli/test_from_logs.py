import json
import re

import pytest

from endpoint import endpoint
from misstep import load, plugins
from misstep.cli.main import main
from misstep.data.run_split import read_split
from misstep.run_folder import RunFolder
from scenes import TINY_CONFIG

pytestmark = pytest.mark.slow
LARGE = "roles:\n  large_planner: {model: big, logs: logs.jsonl, input_price: 3, output_price: 15}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("logs")
    main(["init", str(folder), "--logs"])
    small = re.sub(r"rewards:\n.*\n.*\n", "", TINY_CONFIG.format(model=tiny))
    small = small.replace("tasks: tasks.jsonl", "logs: logs.jsonl").replace("max_steps: 4", "max_steps: 0")
    (folder / "config.yaml").write_text(small + LARGE)
    lines = (folder / "logs.jsonl").read_text().splitlines(keepends=True)
    (folder / "logs.jsonl").write_text("".join(lines[:24]))
    assert main(["train", str(folder / "config.yaml"), f"output_dir={folder / 'run'}"]) == 0
    return RunFolder(folder / "run")


def test_the_report_leads_with_money_and_says_that_the_large_model_is_a_replay(run):
    money = run.results()["hierarchy"]["money"]
    assert [row["success"] for row in money.values()] == [1, 0, 1]
    assert money["large_alone"]["cost_per_million"] > 0 == money["small_alone"]["cost_per_million"]
    page = run.report_file.read_text()
    assert (
        page.index("cost of a million tasks") < page.index("replay of its logs") < page.index("Did training")
    )
    assert "its own runs score 100% here" in page


def test_what_was_handed_over_is_trained_on_and_the_new_run_is_gated(cli, run, tmp_path):
    served, goal = tmp_path / "served.jsonl", "Ben would like to take Emma home."
    library = plugins.load(f"{run.path.parent}/tools.py:Library", "env")
    with endpoint(lambda body: 'find_member("Ben")\nlend_book(2, "Emma")') as server:
        settings = [*server.role("large_planner"), f"serve.record={served}", "agent.max_plan_steps=4"]
        assert load(run.path, *settings).solve(goal, library).status == "completed"
    assert "large_planner" in [turn["role"] for turn in json.loads(served.read_text())["turns"]]
    results = cli("retrain", run.path, served, "--out", tmp_path / "next")
    old, new = read_split(run), read_split(RunFolder(tmp_path / "next"))
    assert (len(new.train), new.test, new.dev) == (len(old.train) + 1, old.test, old.dev)
    assert f"{len(new.train)} solutions are taught" in cli.stderr
    assert (results["against"]["regressed"], [*results["against"]["arms"]]) == (False, ["new", "old"])

    own = json.loads(served.read_text()) | {"turns": [], "attempts": []}
    served.write_text(json.dumps(own))
    assert "finished every one of these by itself" in cli("retrain", run.path, served)["error"]
