from collections import Counter

from misstep.algorithms.advantages import is_flat
from misstep.algorithms.curriculum import Curriculum
from misstep.algorithms.examples import Examples
from misstep.algorithms.groups import roll_out
from misstep.algorithms.solution_search import SolutionSearch
from scenes import FORGETFUL, RIGHT, SOLVED, Scripted, failed, shop, shop_task, turn

SMALL = [
    "train.tasks_per_step=1",
    "train.num_generations=2",
    "train.critic_groups=2",
    "train.critic_generations=2",
]


class Truthful(Scripted):
    async def complete(self, requests):
        return [turn("critic", SOLVED if "4. ship" in r.prompt[1]["content"] else failed()) for r in requests]


def step(runner, planner, pool=None, critic=None):
    policies = {"planner": planner, "critic": critic or Truthful()}
    pool = pool or [shop_task()]
    return roll_out(
        1,
        pool,
        Curriculum(),
        SolutionSearch(Examples(runner)),
        lambda jobs: runner.run(jobs, policies),
        lambda f: f(),
    )


def test_reflections_branch_from_one_failed_and_one_solved_attempt_and_repairs_form_a_group():
    runner = shop(*SMALL)
    planner = Scripted(RIGHT, FORGETFUL, '4. ship($1, "Rome")', "4. cancel($1)")
    rollouts = step(runner, planner)
    assert Counter(episode.turns[0].text for episode in rollouts.branches) == {RIGHT: 2, FORGETFUL: 2}
    assert [len(group) for group in rollouts.groups["critic"]] == [2, 2]
    _, repairs = rollouts.groups["planner"]
    harmed, repaired = sorted(repairs, key=lambda member: member.turn.text)
    assert max(repaired.advantages) > 0 > min(harmed.advantages)
    assert len(planner.prompts) == 4


def test_a_broken_solution_is_forked_where_the_planner_made_no_mistake_of_its_own():
    assert all(e.attempts[0].success for e in step(shop(*SMALL), Scripted(RIGHT)).branches)
    rollouts = step(shop(*SMALL, "train.broken_share=1"), Scripted(RIGHT), critic=Scripted(failed()))
    broken = [episode for episode in rollouts.branches if not episode.attempts[0].success]
    assert len(broken) == 2
    assert broken[0].turns[0].text == broken[1].turns[0].text != RIGHT
    assert len({episode.id for episode in rollouts.branches}) == 4
    # The planner is credited for its first plans and its repairs, and never for the broken plan.
    assert [[member.turn.text for member in group] for group in rollouts.groups["planner"]] == [
        [RIGHT] * 2
    ] * 2


def test_first_plans_meet_no_faults_and_every_fork_meets_the_same_ones():
    rollouts = step(shop(*SMALL, "faults.transient=0.6"), Scripted(RIGHT))
    assert all(episode.success for episode in rollouts.first)
    one, other = ([(s.number, s.fault) for s in e.steps_of(e.attempts[0])] for e in rollouts.branches)
    assert one == other
    assert one[-1][1] == "transient"


def test_a_flat_group_gets_more_samples_if_it_failed_and_gives_way_to_another_task_if_it_succeeded():
    runner = shop(*SMALL, "train.resamples=1", "train.critic_groups=0")
    pool = [shop_task(), shop_task(city="Oslo")]
    failing = step(runner, Scripted(FORGETFUL, FORGETFUL, RIGHT), pool)
    assert [[e.success for e in group] for group in failing.by_task] == [[False, False, True, True]]
    assert not is_flat(failing.groups["planner"][0])
    solving = step(runner, Scripted(RIGHT), pool)
    assert sorted(group[0].task.id for group in solving.by_task) == sorted(task.id for task in pool)
    assert len(step(runner, Scripted(FORGETFUL, RIGHT), pool).first) == 2


def test_outcome_credit_gives_every_token_of_an_attempt_the_same_advantage():
    runner = shop(*SMALL, "train.credit=outcome", "train.critic_groups=0")
    [group] = step(runner, Scripted(RIGHT, RIGHT.replace("mug", "hat"))).groups["planner"]
    assert sorted(round(a, 6) for member in group for a in set(member.advantages)) == [-0.5, 0.5]


def test_expert_iteration_does_not_change_the_advantages():
    def credited(*overrides):
        runner = shop(*SMALL, "train.critic_groups=0", *overrides)
        [group] = step(runner, Scripted(RIGHT, RIGHT.replace("mug", "towel"))).groups["planner"]
        return [member.advantages for member in group]

    assert credited() == credited("train.lesson_weight=0") != credited("train.credit=outcome")


def test_repairs_are_compared_only_where_they_were_given_the_same_advice():
    planner = Scripted(FORGETFUL, FORGETFUL, '4. ship($1, "Rome")', "4. cancel($1)")
    rollouts = step(shop(*SMALL), planner, critic=Scripted(failed(), failed(advice="cancel")))
    assert {e.attempts[1].success for e in rollouts.branches} == {True, False}
    assert len(rollouts.groups["planner"]) == 1
