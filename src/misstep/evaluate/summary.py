"""A run's results in words and rows, for the terminal and the report alike."""

from typing import Any

COLUMNS = (
    "arm",
    "solved",
    "95% interval",
    "first attempt",
    "false success",
    "silent mistakes caught",
    "tasks",
)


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


def conclusions(results: dict[str, Any]) -> list[str]:
    sentences = []
    for found in results["comparisons"]:
        low, high = found["ci95"]
        word = "better" if low > 0 else "worse" if high < 0 else "inconclusive"
        sentences.append(
            f"{found['arm']} against {found['baseline']}: {100 * found['difference']:+.1f} points "
            f"(paired 95% interval {100 * low:+.1f} to {100 * high:+.1f}), {word}."
        )
    if results["step"] == 0:
        sentences.append("The bundle holds the warm start: no RL step did as well on dev tasks.")
    return sentences
