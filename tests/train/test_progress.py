from misstep.train import progress
from served import until


def test_a_log_is_told_of_the_innermost_work_while_nothing_else_is_said(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    with progress.Progress().stage("the run"):
        with progress.Progress().bar("dev tasks", 4) as advance:
            advance("so far")
            until(lambda: "dev tasks 1/4" in capsys.readouterr().err)
            assert "the run" not in until(lambda: capsys.readouterr().err)
        until(lambda: "the run, 0:00:" in capsys.readouterr().err)
