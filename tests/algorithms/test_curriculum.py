from collections import Counter

from misstep import Episode, Task
from misstep.algorithms.curriculum import Curriculum

POOL = [Task(goal=str(number)) for number in range(10)]


def test_every_new_task_is_seen_once_in_each_pass_in_an_order_set_by_the_seed():
    def order(seed):
        curriculum = Curriculum()
        return [int(task.goal) for _ in range(7) for task in curriculum.take(POOL, 3, seed)]

    assert sorted(order(0)[:10]) == sorted(order(0)[10:20]) == list(range(10))
    assert order(0) == order(0) != order(1)


def test_tasks_with_mixed_results_come_up_most_and_none_is_dropped():
    curriculum = Curriculum()
    for task, results in zip(POOL, ([True] * 6, [False] * 6, [True, False] * 3), strict=False):
        curriculum.note([Episode(task=task, success=result) for result in results])
    restored = Curriculum.model_validate_json(curriculum.model_dump_json())
    taken = curriculum.take(POOL[:3], 300, 0)
    counts = Counter(task.goal for task in taken)
    assert counts["2"] > 3 * max(counts["0"], counts["1"])
    assert min(counts["0"], counts["1"]) > 10
    assert restored.take(POOL[:3], 300, 0) == taken


def test_new_tasks_of_a_mastered_kind_come_up_less_and_those_of_a_hard_kind_do_not():
    pool = [
        Task(goal=f"{tag} {number}", tags=[tag]) for tag in ("easy", "hard", "new") for number in range(200)
    ]
    curriculum = Curriculum()
    for tag in ("easy", "hard") * 10:
        curriculum.note([Episode(task=Task(goal=tag, tags=[tag]), success=tag == "easy")] * 4)
    counts = Counter(task.tags[0] for task in curriculum.take(pool, 400, 0))
    assert 10 < counts["easy"] < 50
    assert min(counts["hard"], counts["new"]) > 170
