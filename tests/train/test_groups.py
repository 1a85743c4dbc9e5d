from collections import Counter

from misstep.train.groups import roll_out, tasks_for
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn


class Truthful(Scripted):
    async def complete(self, requests):
        return [turn("critic", SOLVED if "4. ship" in r.prompt[1]["content"] else failed()) for r in requests]


def test_every_task_is_seen_once_in_each_pass_in_an_order_set_by_the_seed():
    def order(seed):
        config = shop(f"seed={seed}", "train.tasks_per_step=3").config
        return [index for step in range(1, 8) for index in tasks_for(step, 10, config)]

    assert sorted(order(0)[:10]) == sorted(order(0)[10:20]) == list(range(10))
    assert order(0) == order(0) != order(1)


def test_reflections_branch_from_one_failed_and_one_solved_attempt_and_repairs_form_a_group():
    suite = shop("train.num_generations=2", "train.critic_groups=2", "train.critic_generations=2")
    planner = Scripted(RIGHT, FORGETFUL, '4. ship($1, "Rome")', "4. cancel($1)")
    policies = {"planner": planner, "critic": Truthful()}
    rollouts = roll_out(1, [shop_task()], suite.config, suite.rubric, lambda jobs: suite.run(jobs, policies))
    assert Counter(episode.turns[0].text for episode in rollouts.branches) == {RIGHT: 2, FORGETFUL: 2}
    assert [len(group) for group in rollouts.groups["critic"]] == [2, 2]
    _, repairs = rollouts.groups["planner"]
    harmed, repaired = sorted(repairs, key=lambda member: member.turn.text)
    assert max(repaired.advantages) > 0 > min(harmed.advantages)
    assert len(planner.prompts) == 4
