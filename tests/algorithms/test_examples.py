import pytest

from misstep import Task, tool
from misstep.algorithms.examples import Examples
from misstep.algorithms.sft_dataset import HINTED_PLANS, SftDataset
from misstep.data.tasks import Splits
from misstep.types.reflection import parse_reflection
from scenes import FORGETFUL, OPEN, RIGHT, Scripted, play, shop, shop_task
from talk import runner_of


@pytest.mark.slow
def test_the_planner_learns_every_solution_and_repairs_that_really_work():
    runner = shop()
    dataset = SftDataset(Examples(runner))
    taught = [example for [example] in dataset.for_planner(epochs=2, repair_count=30)]
    tasks = {task.goal: task for task in dataset.solved}
    plans = [example for example in taught if example.prompt[1]["content"] in tasks]
    assert len(plans) == 2 * len(tasks)
    hinted = [example for example in taught if "(no steps)" in example.prompt[1]["content"]]
    assert HINTED_PLANS / 2 < len(hinted) <= HINTED_PLANS
    fixes = [example for example in taught if example not in plans + hinted]
    assert len(fixes) == 30
    assert any("undo" in fix.prompt[1]["content"].split("\n")[-1] for fix in fixes)
    for fix in fixes:
        goal, *log, _ = fix.prompt[1]["content"].split("\n")
        if [line.split(".")[0] for line in log] == [str(n + 1) for n in range(len(log))]:
            episode = play(
                runner, tasks[goal], "\n".join(line.split(" -> ")[0] for line in log), "", fix.text
            )
            assert [attempt.success for attempt in episode.attempts] == [False, True]


def test_the_critic_learns_from_pairs_and_from_the_planners_own_attempts():
    runner = shop()
    planner = Scripted('cannot("no")')
    units = SftDataset(Examples(runner)).for_critic(
        140, 0, lambda jobs: runner.run(jobs, {"planner": planner}), {}
    )
    said = [[parse_reflection(example.text) for example in unit] for unit in units]
    assert not any(reflection.problem for unit in said for reflection in unit)
    assert sum({r.is_solved for r in unit} == {True, False} for unit in said) > 40
    assert {r.cause for unit in said for r in unit} >= {"wrong_tool", "wrong_argument", "missing_step"}
    assert len(planner.prompts) == 2 * (70 - 48)


def test_the_marks_and_the_choices_of_a_review_count_extra():
    runner = shop()
    [review] = Examples(runner).reviews(play(runner, shop_task(), FORGETFUL))
    deciding = [review.text[start:end].strip() for start, end in review.deciding]
    assert deciding == ["3;", "missing", "failed", "none", "missing_step", "replan"]


def test_a_checklist_needs_only_the_checker_and_is_shown_in_reviews():
    runner = shop("agent.checklist_first=true")
    make, task = Examples(runner), shop_task()
    [checklist] = make.checklist(task)
    assert (checklist.prompt[1]["content"], checklist.text) == (task.goal, "add mug; ship Rome")
    [review] = make.reviews(play(runner, task, FORGETFUL))
    assert review.prompt[1]["content"].split("\n")[-1].startswith("draft evidence: add mug: 3; ship Rome: ?")
    assert Examples(shop()).checklist(task) == []


def test_a_found_solution_keeps_only_the_steps_that_the_goal_needs():
    runner, task = shop(), shop_task()
    padded = OPEN + '3. view($1)\n4. add($1, "mug")\n5. downgrade($1)\n6. ship($1, "Rome")'
    make, attempts = Examples(runner), [play(runner, task, plan) for plan in (FORGETFUL, padded)]
    assert make.solved_by(task, attempts[:1]) is None
    assert [example.text for example in make.plan(make.solved_by(task, attempts))] == [RIGHT]


def test_a_repair_undoes_the_harm_and_looks_up_again_only_what_the_rest_needs():
    runner, task = shop(), shop_task(solution=RIGHT)
    [repair] = Examples(runner).repair(task, play(runner, task, RIGHT.replace("mug", "hat")))
    assert repair.prompt[1]["content"].endswith("wrong_argument at 3: add mug, undo add hat")
    assert repair.text == OPEN + '3. add($1, "mug")\n4. remove($1, "hat")'


class Corridor:
    def reset(self):
        self._room, self.is_out = 0, False

    def snapshot(self):
        return {"is_out": self.is_out}

    @tool(idempotent=True)
    def walk(self, door: str):
        if door != "abc"[self._room]:
            raise ValueError("no such door here")
        self._room += 1
        self.is_out = self._room == 3


def test_a_repair_goes_on_where_steps_cannot_be_taken_twice_and_reads_each_result_as_the_solution_does():
    task = Task(goal="Get out.", solution=['walk("a")', "...", 'walk("b")', "...", 'walk("c")'])
    runner = runner_of(Corridor)
    runner.splits = Splits([task], [], [], 1)
    make = Examples(runner)
    repair = make.repair(task, make.mistaken(task, 'walk("a")\nwalk("c")'))
    assert [[call.arguments["door"] for call in e.message.calls] for e in repair] == [["b"], ["c"], []]
    assert [len(example.message.calls) for example in make.hinted_plan(task, "key")] == [1, 1, 1, 0]
