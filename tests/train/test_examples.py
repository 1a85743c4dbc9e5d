from misstep.core.reflection import parse_reflection
from misstep.train.examples import Examples
from scenes import Scripted, play, shop


def test_the_planner_learns_every_solution_and_repairs_that_really_work():
    suite = shop()
    examples = Examples(suite)
    taught = [example for [example] in examples.for_planner(epochs=2, repair_count=30)]
    tasks = {task.goal: task for task in examples.solved}
    plans = [example for example in taught if example.prompt[1]["content"] in tasks]
    assert len(plans) == 2 * len(tasks)
    fixes = [example for example in taught if example not in plans]
    assert len(fixes) == 30
    assert any("undo" in fix.prompt[1]["content"].split("\n")[-1] for fix in fixes)
    for fix in fixes:
        goal, *log, _ = fix.prompt[1]["content"].split("\n")
        if [line.split(".")[0] for line in log] == [str(n + 1) for n in range(len(log))]:
            episode = play(suite, tasks[goal], "\n".join(line.split(" -> ")[0] for line in log), "", fix.text)
            assert [attempt.success for attempt in episode.attempts] == [False, True]


def test_the_critic_learns_from_pairs_and_from_the_planners_own_attempts():
    suite = shop()
    planner = Scripted('cannot("no")')
    units = Examples(suite).for_critic(140, lambda jobs: suite.run(jobs, {"planner": planner}))
    said = [[parse_reflection(example.text) for example in unit] for unit in units]
    assert not any(reflection.problem for unit in said for reflection in unit)
    assert sum({r.is_solved for r in unit} == {True, False} for unit in said) > 40
    assert {r.cause for unit in said for r in unit} >= {"wrong_tool", "wrong_argument", "missing_step"}
    assert len(planner.prompts) == 2 * (70 - 48)
    example = units[0][0]
    assert {example.text[a:b].strip() for a, b in example.deciding} <= {
        "solved",
        "failed",
        "missing",
        *"123456789",
    }
