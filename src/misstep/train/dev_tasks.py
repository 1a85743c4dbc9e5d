"""Playing the dev tasks, which decide what the bundle holds."""

from dataclasses import replace
from typing import Any

from misstep.agents.spec import RolloutSpec
from misstep.config.schema import Hierarchy
from misstep.data.tasks import first_few
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import wilson
from misstep.run_folder import RunFolder
from misstep.train import alerts
from misstep.train.calibrating import HOLDING_NOTHING, calibration_from, hold_threshold, with_errors
from misstep.train.checkpoints import State
from misstep.train.context import TrainContext
from misstep.train.tracking import Tracker
from misstep.types.calibration import UNCALIBRATED, Calibration
from misstep.types.episode import CRITIC, PLANNER, ROLES, Episode, Turn
from misstep.types.messages import USER
from misstep.types.settings import ReviewTime, planner_alone

MEASURES = (
    "success",
    "score",
    "first_attempt",
    "false_success",
    "wrong_change_rate",
    "silent_mistakes_caught",
    "solved_recall",
    "verdict_auroc",
    "n",
)
FIRST_BASE_TASKS = 16


def measure_base(context: TrainContext, state: State) -> None:
    """Play the dev tasks with no adapter. The bundle has to do at least as well.

    A model that is lost takes longest, so a few tasks come first, and may show that it is far behind.
    """
    specs, episodes = _specs(context), []
    for part in filter(None, (specs[:FIRST_BASE_TASKS], specs[FIRST_BASE_TASKS:])):
        episodes += context.run_untrained(part, "dev tasks: base")
        scores = [episode.score or 0.0 for episode in episodes if episode.is_measured]
        if wilson(sum(scores), len(scores))[1] < max(state.dev_success.values(), default=0):
            break
    if episodes and (measures := measure(episodes))["n"]:
        state.base_dev_success = measures["score"]
        context.progress.say(f"Dev success of the base model: {measures['success']:.0%} of {measures['n']}")


def measure_checkpoint(context: TrainContext, tracker: Tracker, state: State) -> list[Episode]:
    if not (episodes := _played(context, state, f"at step {state.step}")):
        return []
    measures = measure(episodes)
    tracker.log("dev", state.step, {name: measures[name] for name in MEASURES})
    for alert in alerts.after_dev(state) if measures["n"] else ():
        tracker.alert(*alert)
    return episodes


def with_last_critic(context: TrainContext, run: RunFolder, state: State) -> State:
    """Try the last critic beside an earlier planner that did best, and return the state to publish.

    The critic learns from real mistakes in RL, whether or not the planner gains by it.
    """
    best, last = state.best_step, state.step
    if best == last or context.runner.local != ROLES or not context.rl_rates[CRITIC]:
        return state
    context.load(run.checkpoint(last))
    context.model.load_adapter(PLANNER, run.checkpoint(best) / PLANNER)
    context.recall(run.checkpoint(best))
    trial = State(step=best, critic_step=last, base_dev_success=state.base_dev_success)
    _played(context, trial, f"with the planner of step {best} and the critic of step {last}")
    is_as_good = trial.dev_success.get(best, -1) >= state.dev_success[best]
    return trial if is_as_good and not (trial.without_critic or trial.base_is_best) else state


def _played(context: TrainContext, state: State, which: str) -> list[Episode]:
    """Play the dev tasks with the loaded adapters, and note in the state what they decide."""
    if not (specs := _specs(context)):
        return []
    with context.keeping_keys():
        episodes = _calibrated(context, specs, state)
    if not (measures := measure(episodes))["n"]:
        return episodes
    state.dev_success[state.step] = measures["score"]
    said = f"Dev success {which}: {measures['success']:.0%} of {measures['n']}"
    if (alone := _without_critic(context, specs, episodes)) and alone["n"] == measures["n"]:
        said += f", and {alone['success']:.0%} with no critic"
        if alone["score"] and _worth(alone) >= _worth(measures):
            state.dev_success[state.step] = alone["score"]
            state.without_critic.append(state.step)
    context.progress.say(said)
    return episodes


def _specs(context: TrainContext) -> list[RolloutSpec]:
    tasks = first_few(context.runner.splits.dev, context.config.eval.max_dev_tasks)
    return [RolloutSpec(task, f"dev/{task.id}", faults="dev") for task in tasks]


def _again(specs: list[RolloutSpec], played: list[Episode], **changes: Any) -> list[RolloutSpec]:
    pairs = zip(specs, played, strict=True)
    return [replace(spec, script=episode.first_turns, **changes) for spec, episode in pairs]


def _calibrated(context: TrainContext, specs: list[RolloutSpec], state: State) -> list[Episode]:
    """Play the specs and calibrate the critic on them. Return them as the bundle would play them."""
    watched = context.run([replace(spec, calibration=HOLDING_NOTHING) for spec in specs], title="dev tasks")
    if CRITIC not in context.runner.roles:
        return watched
    calibration, review = calibration_from(watched), context.config.agent.review
    played = watched
    # A review that could not be weighed may have held a change all the same.
    if review != ReviewTime.BEFORE and (calibration.verdict or measure(watched)["held_rate"]):
        unreviewed = _again(specs, watched, calibration=calibration, review=ReviewTime.AFTER)
        played = context.run(unreviewed, title="dev tasks: review after")
    if review != ReviewTime.AFTER:
        before = _reviewed(context, specs, watched, calibration)
        if (threshold := hold_threshold(watched, before)) < calibration.hold_below:
            calibration = calibration._replace(hold_below=threshold)
            before = _reviewed(context, specs, watched, calibration)
        played = before if review == ReviewTime.BEFORE else _better_review(context, played, before, state)
    if (calibration := with_errors(calibration, played)) != UNCALIBRATED:
        state.calibrations[state.step] = calibration
    return played


def _reviewed(
    context: TrainContext, specs: list[RolloutSpec], watched: list[Episode], calibration: Calibration
) -> list[Episode]:
    """Replay the first attempts and their reviews, which now may hold a change."""
    pairs = zip(_again(specs, watched, calibration=calibration), watched, strict=True)
    reviewed = [replace(spec, asides=_unweighed(episode.asides)) for spec, episode in pairs]
    return context.run(reviewed, title="dev tasks: review before")


def _unweighed(turns: list[Turn]) -> list[Turn]:
    return [turn.model_copy(update={"weighing": None}) for turn in turns]


def _better_review(
    context: TrainContext, after: list[Episode], before: list[Episode], state: State
) -> list[Episode]:
    """Return the episodes of the better time to review."""
    ways = {ReviewTime.AFTER: measure(after), ReviewTime.BEFORE: measure(before)}
    if not all(measures["n"] for measures in ways.values()):
        return after
    for way, measures in ways.items():
        context.progress.say(
            f"Dev tasks with review {way} changes: {measures['success']:.0%} solved, and "
            f"{measures['wrong_change_rate'] or 0:.0%} left with a wrong change"
        )
    ranks = {way: (own["score"], -(own["wrong_change_rate"] or 0)) for way, own in ways.items()}
    if ranks[ReviewTime.BEFORE] <= ranks[ReviewTime.AFTER]:
        return after
    state.reviews_before.append(state.step)
    return before


def _without_critic(context: TrainContext, specs: list[RolloutSpec], played: list[Episode]) -> dict[str, Any]:
    """Measure the planner alone, from the same first attempts. A critic with other duties is not in doubt."""
    config = context.config
    has_others = config.roles.keys() - {USER} or config.hierarchy != Hierarchy()
    has_duties = config.agent.milestones or config.agent.review == ReviewTime.BEFORE
    if config.strategy != "reflect" or has_duties or has_others:
        return {}
    alone = _again(specs, played, strategy=planner_alone(config.format))
    return measure(context.run(alone, title="dev tasks: no critic"))


def _worth(measures: dict[str, Any]) -> tuple[float, int, float]:
    """Rank by score, then by how seldom a failure is passed off as a success, then by wrong changes."""
    false_claims = round(measures["false_success"] * measures["claims"])
    return measures["score"], -false_claims, -(measures["wrong_change_rate"] or 0)
