import json
import re
import shlex
import subprocess
import sys

import pytest

from scenes import ROOT, TINY_CONFIG

pytestmark = pytest.mark.slow


def test_the_guides_commands_lead_from_nothing_to_a_served_pair(cli, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/guide.md").read_text()
    init, *others, serve = (shlex.split(line)[1:] for line in re.findall(r"^misstep .*", guide, re.MULTILINE))
    cli(*init)
    small = re.sub(r"rewards:\n.*\n.*\n", "", TINY_CONFIG.format(model=tiny))
    (tmp_path / "demo/config.yaml").write_text(small.replace("max_steps: 4", "max_steps: 1"))
    assert [words[0] for words in others if "error" not in cli(*words)] == ["check", "train", "run", "export"]
    command = [sys.executable, "-m", "misstep", *serve[:-1], "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            exec(
                re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1].replace(
                    "http://127.0.0.1:8000/v1", url
                ),
                {},
            )
        finally:
            server.terminate()
    assert capsys.readouterr().out.startswith(("stop", "tool_calls"))
