"""The training curves, and cost against success."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from misstep.eval.summary import percent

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
"""Each chart's title maps to the stage, metric and label of each of its lines."""


@dataclass(frozen=True)
class Chart:
    title: str
    last_step: int
    top: float
    lines: dict[str, list[tuple[float, float]]]
    """Each label maps to its line's points, in the picture's coordinates."""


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


class Point(NamedTuple):
    """A point is placed in the picture's coordinates."""

    x: float
    y: float
    interval: list[float]


@dataclass(frozen=True)
class CostChart:
    unit: str
    most: float
    bottom: float
    top: float
    points: dict[str, Point]
    curve: list[tuple[float, float]]
    rows: list[tuple[str, ...]]
    """These rows give the arms in figures."""


def cost_chart(results: dict[str, Any]) -> CostChart | None:
    """Chart success against cost: money if anything has a price, and else the large model's calls.

    The success axis spans only the intervals: from 0, a lead of ten points could hardly be seen.
    """
    arms = results["arms"]
    if "large_alone" not in arms:
        return None
    names = ("small_alone", "hierarchy", "large_alone", "large_screened")
    shown = {name: arms[name] for name in names if name in arms}
    swept = (results["hierarchy"].get("sweep") or {}).get("curve", [])
    key = "cost_per_task" if shown["large_alone"]["cost_per_task"] else "large_calls_per_task"
    most = max(point[key] for point in [*shown.values(), *swept]) or 1.0
    shares = [*(end for arm in shown.values() for end in arm["ci95"]), *(point["success"] for point in swept)]
    bottom, top = math.floor(10 * min(shares)) / 10, math.ceil(10 * max(shares)) / 10

    def height(share: float) -> float:
        return round(HEIGHT * (top - share) / (top - bottom), 1)

    def place(point: dict[str, Any]) -> tuple[float, float]:
        return round(WIDTH * point[key] / most, 1), height(point["success"] or 0)

    points = {name: Point(*place(arm), [*map(height, arm["ci95"])]) for name, arm in shown.items()}
    rows: list[tuple[str, ...]] = [
        (name, percent(arm["success"]), f"{arm['large_calls_per_task']:.2f}", f"{arm['cost_per_task']:.3g}")
        for name, arm in shown.items()
    ]
    return CostChart(key.replace("_", " "), most, bottom, top, points, [*map(place, swept)], rows)
