"""The hierarchy's results in words and rows: what it saves, and how it routes."""

from typing import Any

MONEY_COLUMNS = (
    "who works",
    "solved",
    "wrong changes",
    "large-model calls a task",
    "cost of a million tasks",
)
WHO = {"large_alone": "the large model alone", "small_alone": "the pair alone", "hierarchy": "both"}


def money_rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a row for each model alone and for both, on the tasks that all three played."""
    return [
        (
            WHO[arm],
            f"{row['success']:.1%}",
            f"{row['wrong_change_rate']:.1%}",
            f"{row['large_calls_per_task']:.2f}",
            f"{row['cost_per_million']:,.0f}",
        )
        for arm, row in results.get("hierarchy", {}).get("money", {}).items()
    ]


def money_remarks(results: dict[str, Any]) -> list[str]:
    hierarchy = results["hierarchy"]
    large, small, both = (hierarchy["money"][arm] for arm in WHO)
    if price := large["cost_per_million"]:
        lines = [_saving("Together they", both, large), _saving("The pair alone would", small, large)]
        if not small["cost_per_million"]:
            lines.append("The pair counts as free. Set `agent.input_price` and `agent.output_price`.")
    else:
        lines = [
            "For the saving in money, give `roles.large_planner` an `input_price` and an `output_price`."
        ]
    if hierarchy.get("replayed"):
        lines.append(
            "The large model is a replay of its logs, and was not called. It took only untouched tasks, and "
            "began each anew."
        )
    if price and hierarchy.get("estimated"):
        lines.append("Some of its logs give no `usage`, so their tokens are reckoned from their length.")
    return lines


def _saving(who: str, own: dict[str, float], large: dict[str, float]) -> str:
    saved, lead = large["cost_per_million"] - own["cost_per_million"], own["success"] - large["success"]
    money = f"save {saved:,.0f}" if saved >= 0 else f"cost {-saved:,.0f} more"
    return (
        f"{who} {money} for a million tasks ({abs(saved) / large['cost_per_million']:.0%}), at "
        f"{100 * lead:+.1f} points of success."
    )


def routing_remarks(hierarchy: dict[str, Any]) -> list[str]:
    least, changing = hierarchy.get("plan_threshold"), hierarchy.get("change_threshold")
    routes = "; ".join(f"{route}: {count}" for route, count in hierarchy["routes"].items())
    lines = [
        f"The hierarchy escalates below a confidence of {hierarchy['threshold']:.3g}"
        + (f", and before any call below a first plan's probability of {least:.3g}" if least else "")
        + (f", and in place of a first change below {changing:.3g}" if changing else "")
        + ". Each is averaged with the chance, going by its logs, that the large model fails"
        * hierarchy.get("prospects", False)
        + f". Tasks by route: {routes}."
    ]
    if share := hierarchy.get("unfamiliar"):
        lines.append(
            f"{share:.0%} of the goals were unlike any in training, and so were for the large model "
            "(`hierarchy.unfamiliar`)."
        )
    dev = hierarchy["dev"]
    if dev.get("routes"):
        ways = [*dev["routes"].items(), ("as fitted", dev)]
        ways += [("fitted on other dev tasks", dev["held_out"])] if dev.get("held_out") else []
        lines.append(f"On dev tasks, {'; '.join(f'{way}: {_value(route)}' for way, route in ways)}.")
    if not dev["met"]:
        lines.append(
            f"No routing met your target or budget on dev tasks. The nearest was taken: {_value(dev)}."
        )
    if share := hierarchy.get("handed_over"):
        lines.append(
            f"It handed over {share:.0%} of the tasks. Handing over as many at random would solve "
            f"{hierarchy['random_success']:.1%}."
        )
    if (hierarchy.get("recovered") or 0) > 1:  # A share of a small lead would be a large and empty figure.
        return [*lines, "It solved more than either model alone."]
    if hierarchy.get("recovered") is not None:
        lines.append(
            f"It recovered {hierarchy['recovered']:.0%} of the large model's lead of "
            f"{100 * hierarchy['gap']:.1f} points, with {hierarchy['large_calls']:.2f} large-model calls a "
            f"task. Random escalation needs {hierarchy['random_calls']:.2f} for as much of it."
        )
    elif "gap" in hierarchy:
        lines.append("The large model alone did no better than the small one.")
    if (sweep := hierarchy.get("sweep")) and sweep["large_calls"] is not None:
        lines.append(
            f"Sweeping the first plan's threshold over the test tasks, {sweep['recovered']:.0%} of the lead "
            f"takes {sweep['large_calls']:.2f} calls a task, against {sweep['random_calls']:.2f} at random."
        )
    return lines


def _value(route: dict[str, Any]) -> str:
    return f"{route['success'] or 0:.1%} solved, at {route['cost'] or 0:.3g} a task"
