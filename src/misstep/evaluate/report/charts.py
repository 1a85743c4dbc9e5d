"""The training curves, and cost against success."""

from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 300, 120
CHARTS = {
    "Success": [
        ("rl", "success", "first attempts"),
        ("rl", "repair_success", "repairs"),
        ("dev", "success", "dev"),
    ],
    "Critic's rewards": [("rl", f"reward/critic/{part}", part) for part in ("verdict", "evidence", "step")],
    "Flat groups": [("rl", f"{role}/flat_groups", role) for role in ("planner", "critic")],
    "Entropy": [("rl", f"{role}/entropy", role) for role in ("planner", "critic")],
    "KL from the warm start": [("rl", f"{role}/kl", role) for role in ("planner", "critic")],
    "Warm-start loss": [(f"warm_start_{role}", "loss", role) for role in ("planner", "critic")],
}
"""By title: the stage, metric and label of each line."""


@dataclass(frozen=True)
class Chart:
    title: str
    last_step: int
    top: float
    lines: dict[str, list[tuple[float, float]]]
    """By label, in the picture's coordinates."""


def charts(metrics: list[dict[str, Any]]) -> list[Chart]:
    drawn = (_chart(title, series, metrics) for title, series in CHARTS.items())
    return [chart for chart in drawn if chart.lines]


def _chart(title: str, series: list[tuple[str, str, str]], metrics: list[dict[str, Any]]) -> Chart:
    values = {
        label: [
            (line["step"], line[key])
            for line in metrics
            if line["stage"] == stage and line.get(key) is not None
        ]
        for stage, key, label in series
    }
    points = [point for line in values.values() for point in line]
    last_step = max((step for step, _ in points), default=0) or 1
    is_share = title in ("Success", "Critic's rewards", "Flat groups")
    top = 1.0 if is_share else max((value for _, value in points), default=0) or 1.0
    lines = {
        label: [
            (round(WIDTH * step / last_step, 1), round(HEIGHT * (1 - value / top), 1)) for step, value in line
        ]
        for label, line in values.items()
        if line
    }
    return Chart(title, last_step, top, lines)


@dataclass(frozen=True)
class CostChart:
    unit: str
    most: float
    points: dict[str, tuple[float, float]]
    """By arm, in the picture's coordinates."""


def cost_chart(arms: dict[str, Any]) -> CostChart | None:
    """In money if anything has a price, and else in the large model's calls."""
    if "large_alone" not in arms:
        return None
    shown = {name: arms[name] for name in ("small_alone", "hierarchy", "large_alone")}
    key = "cost_per_task" if shown["large_alone"]["cost_per_task"] else "large_calls_per_task"
    most = max(arm[key] for arm in shown.values()) or 1.0
    points = {
        name: (round(WIDTH * arm[key] / most, 1), round(HEIGHT * (1 - float(arm["success"] or 0)), 1))
        for name, arm in shown.items()
    }
    return CostChart(key.replace("_", " "), most, points)
