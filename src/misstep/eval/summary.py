"""A run's results in words and rows, for the terminal and the report alike."""

from typing import Any, NamedTuple

from misstep.eval.hierarchy_summary import routing_remarks

COLUMNS = (
    "arm",
    "solved",
    "95% interval",
    "first attempt",
    "false success",
    "silent mistakes caught",
    "tasks",
)
STRATEGY_COLUMNS = (
    "strategy",
    "solved",
    "95% interval",
    "model calls",
    "prompt tokens",
    "all tokens",
    "seconds",
    "plan length",
    "training",
    "RL steps",
)
SHARES = (
    "first_revision_gain",
    "rescue_rate",
    "harm_rate",
    "wrong_change_rate",
    "solved_recall",
    "silent_mistakes_caught",
    "verdict_accuracy",
    "rules_verdict_accuracy",
    "step_accuracy",
    "rules_step_accuracy",
    "cause_accuracy",
    "groundedness",
    "calibration_error",
)
NUMBERS = {
    "score": 3,
    "verdict_auroc": 3,
    "critic_auroc": 3,
    "planner_auroc": 3,
    "brier": 3,
    "tokens_per_solved": 0,
    "model_calls_per_solved": 1,
    "tool_calls_per_solved": 1,
}
"""These measures are shown as numbers, each with this many decimal places."""
WITH_CRITIC = "with_critic"
"""This arm is the pair, where the bundle runs the planner alone."""
DECISIONS = {"verdict": "whether an attempt is solved", "change": "whether a change runs"}
BETTER, WORSE, UNCLEAR = "better", "worse", "inconclusive"
MOST_EXCLUDED = 0.1
"""With more than this share of its tasks left out, a comparison shows nothing."""
NOT_EXECUTED = (
    "Nothing was executed: calls were answered from the logs, and a task counts as solved only if its "
    "plan makes just the calls that worked there."
)
ONLY_SOLVED = (
    "Every test task is one that the logged agent solved, so its own runs score 100% here. Give a `checker` "
    "to test on its failures too."
)


class Answer(NamedTuple):
    question: str
    word: str
    reason: str


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            name,
            percent(arm["success"]),
            f"{arm['ci95'][0]:.0%} to {arm['ci95'][1]:.0%}",
            percent(arm["first_attempt"]),
            percent(arm["false_success"] if arm["claims"] else None),
            f"{percent(arm['silent_mistakes_caught'])} of {arm['silent_mistakes']}"
            if arm["silent_mistakes"]
            else "-",
            f"{arm['n']} ({arm['excluded']} left out)" if arm["excluded"] else str(arm["n"]),
        )
        for name, arm in results["arms"].items()
    ]


def strategy_rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            name,
            percent(row["success"]),
            f"{row['ci95'][0]:.0%} to {row['ci95'][1]:.0%}",
            f"{row['model_calls_per_task']:.1f}",
            f"{row['prompt_tokens_per_task']:.0f}",
            f"{row['tokens_per_task']:.0f}",
            f"{row['seconds_per_task']:.2f}",
            "-" if row["plan_length"] is None else f"{row['plan_length']:.2f}",
            f"{row['training_seconds'] / 60:.1f}",
            str(row["rl_steps"]),
        )
        for name, row in results["strategies"].items()
    ]


def details(results: dict[str, Any]) -> list[list[str]]:
    """Return a row for each measure that some arm has."""
    arms = [_details(arm) for arm in results["arms"].values()]
    names = dict.fromkeys(name for arm in sorted(arms, key=len, reverse=True) for name in arm)
    table = ([name, *(arm.get(name, "-") for arm in arms)] for name in names)
    return [row for row in table if set(row[1:]) != {"-"}]


def answers(results: dict[str, Any]) -> list[Answer]:
    against = {c["baseline"]: c for c in results["comparisons"] if c["arm"] == "trained"}
    given = [_did_training_help(results, against), _did_reflection_help(results, against)]
    if leaked := results.get("leaked"):
        reason = f"{leaked} test tasks were trained on. Give `eval_tasks` that are not in `tasks`."
        return [Answer(answer.question, "Inconclusive", reason) for answer in given]
    return given


def has_too_few(comparison: dict[str, Any]) -> bool:
    """Return whether so many tasks were left out that they could have changed the result."""
    excluded = comparison.get("excluded", 0)
    return bool(excluded) and excluded > MOST_EXCLUDED * (comparison["n"] + excluded)


def sentence(comparison: dict[str, Any]) -> str:
    return f"{comparison['arm']} against {comparison['baseline']}: {_gap(comparison)}."


def remarks(results: dict[str, Any]) -> list[str]:
    lines = []
    if results.get("untrained"):
        lines.append("The bundle holds the base model: no checkpoint did as well on dev tasks.")
    elif later := results.get("critic_step"):
        planner = f"of step {results['step']}" if results["step"] else "of the warm start"
        lines.append(f"The bundle holds the planner {planner}, and the critic of step {later}.")
    elif results["step"] == 0:
        lines.append("The bundle holds the warm start: RL did not run, or did less well on dev tasks.")
    if WITH_CRITIC in results.get("arms", {}):
        lines.append("The bundle runs without the critic, which did not help on dev tasks.")
    weights = results.get("weights", {})
    if unheard := [what for name, what in DECISIONS.items() if name in weights and not weights[name][0]]:
        lines.append(f"The critic got no weight on dev tasks in deciding {' or '.join(unheard)}.")
    if errors := sum(arm.get("checker_errors", 0) for arm in results.get("arms", {}).values()):
        lines.append(
            f"The checker raised on what the agent left in {errors} episodes, which count as failed."
        )
    if gain := results.get("repair_gain"):
        lines.append(f"Repair@1 on broken plans, trained against warm_start: {_gap(gain)}.")
    if hierarchy := results.get("hierarchy"):
        lines += routing_remarks(hierarchy)
    if teacher := results.get("teacher"):
        lines.append(
            f"The teacher was called {teacher['calls']} times in training, for {teacher['spent']:.3g} of a "
            f"budget of {teacher['budget']:g}."
        )
    if results.get("graded_by_logs"):
        lines.append(ONLY_SOLVED)
    if judge := results.get("judge"):
        prefers = judge["prefers"]
        lines.append(
            f"The judge preferred reflection on {prefers['reflection']} tasks and the first attempt on "
            f"{prefers['first_attempt']}, with {prefers['tie']} ties. On {prefers['order']} it depended "
            "on the order."
        )
        if judge["n"]:
            lines.append(
                f"It agreed with the checker on {percent(judge['agreement'])} of {judge['n']} tasks."
            )
        if judge["unanswered"]:
            lines.append(f"It left {judge['unanswered']} unanswered: {judge['error']}")
    return lines


def conclusions(results: dict[str, Any]) -> list[str]:
    plain = (f"{answer.question} {answer.word}. {answer.reason}" for answer in answers(results))
    caveat = [NOT_EXECUTED] if results.get("executed") is False else []
    return [*map(sentence, results["comparisons"]), *remarks(results), "", *caveat, *plain]


def _did_training_help(results: dict[str, Any], against: dict[str, Any]) -> Answer:
    has_scores = any("score" in comparison for comparison in results["comparisons"])
    base, warm, trained = (
        percent(arm["success"]) + (f" (score {arm['score']:.2f})" if has_scores else "")
        for arm in map(results["arms"].get, ("base", "warm_start", "trained"))
    )
    warm_up = next(_word(c) for c in results["comparisons"] if c["baseline"] == "base")
    rl = _word(against["warm_start"])
    reason = f"The base model solved {base}, the warm start {warm} and the trained model {trained}. "
    if results.get("rewarded_steps") == 0 and results["step"]:
        reason += "RL's part: none, since no group's rewards differed. "
        reason += f"Expert iteration's, which is supervised: {_gap(against['warm_start'])}."
    elif results.get("step") == 0 and not results.get("critic_step"):
        reason = f"The base model solved {base}, and the warm start {warm}. RL has no part in the bundle."
    else:
        reason += f"GRPO and expert iteration together: {_gap(against['warm_start'])}."
    if "supervised_only" in against:
        reason += (
            f" GRPO's own part, against as much supervised training: {_gap(against['supervised_only'])}."
        )
    if results.get("untrained"):
        reason = f"The base model did best on dev tasks. Here it solved {base}, and the warm start {warm}."
        return Answer("Did training help?", "No", reason)
    clear = {warm_up, rl} - {UNCLEAR}
    word = "Yes" if clear == {BETTER} else "No" if clear == {WORSE} else "Inconclusive"
    return Answer("Did training help?", word, reason)


def _did_reflection_help(results: dict[str, Any], against: dict[str, Any]) -> Answer:
    """Answer yes only if reflection beat every control that was run, and one of them could try again."""
    question = "Did reflection help?"
    if paired := next((c for c in results["comparisons"] if c["arm"] == WITH_CRITIC), None):
        reason = f"Not on dev tasks, so the bundle leaves the critic out. Here it adds {_gap(paired)}."
        return Answer(question, "Inconclusive" if _word(paired) == BETTER else "No", reason)
    controls = {
        name: comparison
        for name, comparison in against.items()
        if name not in ("warm_start", "supervised_only")
    }
    if results["arms"]["trained"].get("verdict_accuracy") is None:
        return Answer(question, "Not measured", "This run has no critic.")
    if not controls:
        return Answer(question, "Not measured", "That needs `eval.controls`, and more than one attempt.")
    closest = min(controls.values(), key=lambda comparison: deciding(comparison)["ci95"][0])
    if lost := [comparison for comparison in controls.values() if _word(comparison) == WORSE]:
        return Answer(question, "No", f"Against {lost[0]['baseline']}: {_gap(lost[0])}.")
    closest = next((c for c in (closest, *controls.values()) if _word(c) == UNCLEAR), closest)
    if _word(closest) == UNCLEAR:
        return Answer(question, "Inconclusive", f"Against {closest['baseline']}: {_gap(closest)}.")
    if set(controls) == {"first_attempt"}:
        return Answer(
            question,
            "Inconclusive",
            "It beat a single try, as any retry might. Add blind_retry to `eval.controls`.",
        )
    return Answer(
        question,
        "Yes",
        f"It beat {', '.join(controls)}. Against the closest, {closest['baseline']}: {_gap(closest)}.",
    )


def deciding(comparison: dict[str, Any]) -> dict[str, Any]:
    """Return the gain that a comparison goes by. With partial credit it is in score, as in training."""
    gain: dict[str, Any] = comparison.get("score", comparison)
    return gain


def _word(comparison: dict[str, Any]) -> str:
    gain, excluded = deciding(comparison), comparison.get("excluded", 0)
    # A result must also survive the worst that the tasks left out could have been.
    if has_too_few(comparison) or (excluded and excluded >= abs(gain["difference"]) * comparison["n"] - 1e-9):
        return UNCLEAR
    word = _side(gain)
    return word if _side(comparison) in (word, UNCLEAR) else UNCLEAR


def _side(gain: dict[str, Any]) -> str:
    low, high = gain["ci95"]
    return BETTER if low > 0 else WORSE if high < 0 else UNCLEAR


def _gap(comparison: dict[str, Any]) -> str:
    low, high = comparison["ci95"]
    interval = f"paired 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    interval += f"; {excluded} tasks left out" if (excluded := comparison.get("excluded")) else ""
    gap = f"{100 * comparison['difference']:+.1f} points ({interval})"
    if score := comparison.get("score"):
        gap += (
            f", and {score['difference']:+.3f} in score ({score['ci95'][0]:+.3f} to {score['ci95'][1]:+.3f})"
        )
    return f"{gap}, {_word(comparison)}"


def _details(arm: dict[str, Any]) -> dict[str, str]:
    broken = arm.get("broken_plans", {})
    shares = {
        **{f"solved within {count}": value for count, value in enumerate(arm.get("success_within", []), 1)},
        "whole conversations solved": arm.get("conversations", {}).get("success"),
        "false success": arm["false_success"] if arm["claims"] else None,
        **{name.replace("_", " "): arm.get(name) for name in SHARES},
        "broken step named": broken.get("step_named"),
        **{f"Repair@{k}": value for k, value in broken.get("repair_at", {}).items()},
    }
    numbers = {
        name.replace("_", " "): f"{arm[name]:.{places}f}"
        for name, places in NUMBERS.items()
        if arm.get(name) is not None
    }
    return {name: percent(value) for name, value in shares.items()} | numbers
