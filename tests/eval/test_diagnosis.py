from pathlib import Path

from chats import calls, lending, result, says, user, write_log


def test_the_report_on_a_log_says_which_tools_fail_why_and_what_follows(cli, tmp_path):
    stuck = [user("<b>Lend</b> Emma.")]
    for key in "abc":
        stuck += [calls((key, "lend_book", {"member": 9})), result(key, "Error: no member has id 9")]
    other = [user("go"), calls(("a", "lend_book", {"member": 12})), result("a", "Error: no member has id 12")]
    log = write_log(tmp_path / "log.jsonl", lending("Ana"), lending(slips=True), [*stuck, says("No.")], other)
    cli("import", log, "--out", tmp_path / "episodes.jsonl")
    found = cli("report", tmp_path / "episodes.jsonl", "agent.input_price=1e6", "agent.output_price=1e6")
    assert found["tools"] == {
        "lend_book": {"calls": 6, "failed": 4, "episodes_failed": 2, "recovered": 0, "looped": 1},
        "find_member": {"calls": 3, "failed": 1, "episodes_failed": 1, "recovered": 1},
    }
    assert found["errors"][0] == {"error": "Error: no member has id …", "tool": "lend_book", "times": 4}
    costs = found["costs"]
    assert [(own["count"], own["model_calls"]) for own in costs.values()] == [(1, 3), (1, 4), (2, 2.5)]
    assert costs["recovered"]["money"] == costs["recovered"]["tokens"] > costs["no error"]["tokens"]
    page = Path(found["report"]).read_text()
    assert "3 of 4 episodes met an error" in page and "<b>Lend" not in page


def test_a_raw_log_is_not_taken_for_episodes(cli, tmp_path):
    assert "misstep import" in cli("report", write_log(tmp_path / "log.jsonl", lending()))["error"]


def test_counts_of_one_episode_are_numbers(cli, tmp_path):
    cli("import", write_log(tmp_path / "log.jsonl", lending()), "--out", tmp_path / "episodes.jsonl")
    found = cli("report", tmp_path / "episodes.jsonl")
    assert [repr(own) for own in (found["looped"], found["tools"]["lend_book"]["failed"])] == ["0", "0"]
