import pytest

from chats import write_log
from misstep.data.episode_files import read_episodes


@pytest.fixture
def imported(cli, tmp_path):
    def run(*lines, flags=(), log=None):
        log = log or write_log(tmp_path / "log.jsonl", *lines)
        run.said = cli("import", log, "--out", tmp_path / "out.jsonl", *flags)
        return list(read_episodes(tmp_path / "out.jsonl"))

    return run
