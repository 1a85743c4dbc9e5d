import pytest

from misstep import read_episodes
from misstep.core.errors import UserError
from misstep.data.episode_files import write_episodes
from scenes import FORGETFUL, SOLVED, failed, play, shop, shop_task


def test_an_episode_is_stored_whole(tmp_path):
    episode = play(shop(), shop_task(), FORGETFUL, failed(), '4. ship($1, "Rome")', SOLVED)
    write_episodes(tmp_path / "e.jsonl", [episode])
    assert list(read_episodes(tmp_path / "e.jsonl")) == [episode]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"version": 99}', "Upgrade misstep"),
        ('{"goal": "x"}', "no format version"),
        ('{"version": 1}', "`task`"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(tmp_path, line, message):
    (tmp_path / "e.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match=f"e.jsonl:2: .*{message}"):
        list(read_episodes(tmp_path / "e.jsonl"))
