"""From a group's scores to an advantage for every sampled token.

A token's advantage is the sum of two terms, as in GiGPO (arXiv 2505.10978):

1. its attempt's total reward, less the group's mean;
2. its step's score, less the mean score of the steps that the group took from the same state.

For the critic, a field of the reflection stands in for a step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from misstep.rewards.builtin import STEPS, step_scores
from misstep.rewards.rubric import Rubric
from misstep.types.episode import CRITIC, PLANNER, Attempt, Episode, Score, Turn
from misstep.types.reflection import field_spans
from misstep.types.tools import ENDINGS

STOP = "stop"
FIELD_REWARDS = {"advice": "repair"}


@dataclass(frozen=True)
class TurnAdvantages:
    turn: Turn
    advantages: list[float]


@dataclass(frozen=True)
class Decision:
    """A decision is one line of a plan, or the choice to end it."""

    state: str
    action: str
    score: float | None
    line: int | None
    turn: int | None = None
    """This is the index of the decision's turn, or None in its attempt's first turn."""


def plan_advantages(group: Sequence[Episode], index: int, rubric: Rubric) -> list[TurnAdvantages]:
    """Return the advantages for attempt `index` of each episode. All must reach it by the same steps.

    Each step keeps a note of its advantage, for the report.
    """
    members = [(episode, episode.attempts[index]) for episode in group]
    outcomes = _centred([rubric.total(attempt.rewards[PLANNER]) for _, attempt in members])
    decisions = [_decisions(episode, attempt) for episode, attempt in members]

    # A step that led somewhere in one attempt is as good in another that went wrong later.
    best: dict[tuple[str, str], float] = {}
    taken: dict[str, list[str]] = defaultdict(list)
    for d in (d for choices in decisions for d in choices if d.score is not None):
        best[d.state, d.action] = max(d.score or 0.0, best.get((d.state, d.action), d.score or 0.0))
        taken[d.state].append(d.action)
    baseline = {state: fmean(best[state, action] for action in actions) for state, actions in taken.items()}

    turns = []
    for (episode, attempt), outcome, choices in zip(members, outcomes, decisions, strict=True):
        worth = {
            (d.turn, d.line): outcome
            + rubric.parts[STEPS].weight * (best[d.state, d.action] - baseline[d.state])
            if d.score is not None
            else 0.0
            for d in choices
        }
        steps = episode.steps_of(attempt)
        for step in steps:
            step.credit = _tidy(worth.get((step.turn, step.line), 0.0))
        for number, turn in episode.turns_of(attempt).items():
            place = number if turn.continues else None
            if turn.stepwise:  # It had read every step before it, so it shares the outcome even after a slip.
                made: list[tuple[int | None, int | None]] = [
                    (place, step.line) for step in steps if step.turn == place
                ]
                made.append((place, None))  # The decision to stop, if the turn made it.
                advantages = [fmean([worth[key] for key in made if key in worth] or [outcome])] * len(
                    turn.ids
                )
            else:
                advantages = [worth.get((place, line), 0.0) for line in _plan_lines(turn)]
            turns.append(TurnAdvantages(turn, [*map(_tidy, advantages)]))
    return turns


def outcome_advantages(group: Sequence[Episode], index: int, rubric: Rubric) -> list[TurnAdvantages]:
    """Give every token of an attempt its total reward less the group's mean, as plain GRPO does."""
    attempts = [episode.attempts[index] for episode in group]
    outcomes = _centred([rubric.total(attempt.rewards[PLANNER]) for attempt in attempts])
    turns = []
    for episode, attempt, outcome in zip(group, attempts, map(_tidy, outcomes), strict=True):
        for step in episode.steps_of(attempt):
            step.credit = outcome
        turns += [
            TurnAdvantages(turn, [outcome] * len(turn.ids)) for turn in episode.turns_of(attempt).values()
        ]
    return turns


def reflection_advantages(group: Sequence[Episode], index: int, rubric: Rubric) -> list[TurnAdvantages]:
    """Return the advantages for each episode's reflection on attempt `index`, which they all share."""
    attempts = [episode.attempts[index] for episode in group]
    scores = _shared_scores(attempts)
    totals = _centred([rubric.total(score) for score in scores])
    parts = {
        name: _centred([rubric.parts[name].weight * score[name].score for score in scores])
        for name in scores[0]
    }

    turns = []
    for member, (episode, attempt) in enumerate(zip(group, attempts, strict=True)):
        assert attempt.critic_turn is not None
        turn = episode.turns[attempt.critic_turn]
        advantages = [totals[member]] * len(turn.ids)
        for field, (start, end) in field_spans(turn.text).items():
            for position, token_end in enumerate(turn.ends):
                if start < token_end <= end and (part := parts.get(FIELD_REWARDS.get(field, field))):
                    advantages[position] += part[member]
        turns.append(TurnAdvantages(turn, [_tidy(advantage) for advantage in advantages]))
    return turns


def is_flat(group: Sequence[TurnAdvantages]) -> bool:
    return not any(any(member.advantages) for member in group)


def plan_margin(one: Episode, other: Episode, rubric: Rubric) -> float:
    """Return how far training prefers one first attempt: by outcome, then by the first differing step."""
    ours, theirs = (rubric.total(episode.attempts[0].rewards[PLANNER]) for episode in (one, other))
    if _tidy(ours - theirs):
        return ours - theirs
    pairs = zip(_decisions(one, one.attempts[0]), _decisions(other, other.attempts[0]), strict=False)
    gap = next(((a.score or 0.0) - (b.score or 0.0) for a, b in pairs if a.action != b.action), 0.0)
    return rubric.parts[STEPS].weight * gap


def critic_margin(one: Episode, other: Episode, rubric: Rubric) -> float:
    """Return how far training prefers one reflection to another on the same first attempt."""
    ours, theirs = map(rubric.total, _shared_scores([one.attempts[0], other.attempts[0]]))
    return ours - theirs


def _shared_scores(attempts: Sequence[Attempt]) -> list[dict[str, Score]]:
    """Return each attempt's critic scores, keeping only the parts that every member has.

    Otherwise a missing part would pass for a score of 0.
    """
    shared = [n for n in attempts[0].rewards[CRITIC] if all(n in a.rewards[CRITIC] for a in attempts)]
    return [{name: attempt.rewards[CRITIC][name] for name in shared} for attempt in attempts]


def _decisions(episode: Episode, attempt: Attempt) -> list[Decision]:
    """Return an attempt's decisions up to its first wrong step.

    What follows was written for a state that never came about.
    """
    *scores, stop_score = step_scores(episode, attempt)
    decisions = []
    for step, score in zip(episode.steps_of(attempt), scores, strict=True):
        decisions.append(Decision(step.state, step.action, score, step.line, step.turn))
        if score is None or (step.outcome and step.outcome.is_wrong) or step.tool in ENDINGS:
            return decisions
    *_, (number, last) = episode.turns_of(attempt).items()
    place = number if last.continues else None
    made_a_call = last.stepwise and any(step.turn == place for step in episode.steps_of(attempt))
    # With `agent.max_turns`, a native message's last call is also its decision to stop.
    is_cut_off = last.message and not any(step.done for step in episode.steps_of(attempt))
    if last.ended and (is_cut_off or not made_a_call):
        decisions.append(Decision(attempt.state, STOP, stop_score, None, place))
    return decisions


def _plan_lines(turn: Turn) -> list[int | None]:
    """Return, for each token, the line of its decision, or None for the decision to stop.

    A newline decides to go on, so it belongs to the line that it opens, as do blank lines before that.
    """
    lines = turn.text.split("\n")
    written = [number for number, line in enumerate(lines) if line.strip() and not line.startswith("```")]
    owners: list[int | None] = []
    for end in turn.ends:
        line = turn.text.count("\n", 0, end)
        owners.append(next((number for number in written if number >= line), None))
    if turn.ended and owners:
        owners[-1] = None
    return owners


def _centred(values: list[float]) -> list[float]:
    mean = fmean(values)
    return [value - mean for value in values]


def _tidy(advantage: float) -> float:
    """Round a tiny advantage to 0, so that a flat group does not seem to have something to teach."""
    return advantage if abs(advantage) > 1e-9 else 0.0
