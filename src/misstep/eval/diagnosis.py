"""What goes wrong in a file of episodes, with no model and no grader. It reads them one at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from misstep.core.values import one_line, shorten
from misstep.data.logs.episodes import may_be_solved
from misstep.eval.summary import percent
from misstep.types.cost import price_of
from misstep.types.episode import Episode, Outcome, Step
from misstep.types.settings import AgentSettings

TOOL_COLUMNS = ("tool", "calls", "failed", "failure rate", "recovered", "looped")
REASON_COLUMNS = ("error", "tool", "times")
COST_COLUMNS = ("episodes", "count", "model calls", "tool calls", "tokens", "money")
KINDS = ("no error", "recovered", "did not recover")
PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|`[^`]*`|[\w.+-]+@[\w.-]+|[\w-]*\d[\w-]*""")
MOST_REASONS, SHOWN = 50_000, 30
SAME_RESULTS = 2
"""A call that worked counts as a loop after this many repeats."""
Tables = dict[str, tuple[Sequence[str], Sequence[Sequence[str]]]]
"""Each table's title maps to its columns and rows."""


def diagnose(episodes: Iterable[Episode], prices: AgentSettings) -> dict[str, Any]:
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    kinds: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    reasons: Counter[tuple[str, str]] = Counter()
    totals: Counter[str] = Counter()
    for episode in episodes:
        failed, looped = [step for step in episode.steps if not step.ok], _looped(episode)
        last = {step.tool: step for step in episode.steps}
        for step in episode.steps:
            tools[step.tool].update(calls=1, failed=int(not step.ok))
        for tool in {step.tool for step in failed}:
            tools[tool].update(episodes_failed=1, recovered=int(last[tool].ok))
        for tool in looped:
            tools[tool]["looped"] += 1
        reasons.update(key for s in failed if (key := _reason(s)) in reasons or len(reasons) < MOST_REASONS)
        cost, origin = episode.cost, episode.origin
        kinds[KINDS[0 if not failed else 1 if may_be_solved(episode) else 2]].update(
            count=1,
            model_calls=cost.model_calls,
            tool_calls=cost.tool_calls,
            prompt_tokens=cost.prompt_tokens,
            completion_tokens=cost.completion_tokens,
        )
        totals.update(
            episodes=1,
            looped=int(bool(looped)),
            wasted_calls=len(failed) + sum(step.outcome is Outcome.REPEATED for step in episode.steps),
            unlabelled=int(origin is not None and not origin.is_labelled),
            estimated=int(origin is not None and origin.is_estimated),
        )
    return {
        **totals,
        "tools": {
            name: dict(counts) for name, counts in sorted(tools.items(), key=lambda t: -t[1]["failed"])
        },
        "errors": [{"error": why, "tool": tool, "times": n} for (why, tool), n in reasons.most_common(SHOWN)],
        "costs": {kind: _means(counts, prices) for kind, counts in kinds.items() if counts["count"]},
    }


def tables(diagnosis: dict[str, Any]) -> Tables:
    tools = [
        (
            shorten(name or "(no call)", 40),
            str(row["calls"]),
            str(row["failed"]),
            percent(row["failed"] / row["calls"]),
            f"{row['recovered']} of {row['episodes_failed']}" if row["failed"] else "-",
            str(row.get("looped", 0)),
        )
        for name, row in list(diagnosis["tools"].items())[:SHOWN]
    ]
    errors = [(row["error"], shorten(row["tool"], 40), str(row["times"])) for row in diagnosis["errors"]]
    costs = [
        (
            kind,
            str(row["count"]),
            f"{row['model_calls']:.1f}",
            f"{row['tool_calls']:.1f}",
            f"{row['tokens']:.0f}",
            f"{row['money']:.3g}" if row["money"] else "-",
        )
        for kind, row in diagnosis["costs"].items()
    ]
    every: Tables = {
        "Which tools fail": (TOOL_COLUMNS, tools),
        "Why": (REASON_COLUMNS, errors),
        "What an episode costs": (COST_COLUMNS, costs),
    }
    return {title: (columns, rows) for title, (columns, rows) in every.items() if rows}


def sentences(diagnosis: dict[str, Any]) -> list[str]:
    costs, count = diagnosis["costs"], diagnosis["episodes"]
    recovered, lost = (costs.get(kind, {}).get("count", 0) for kind in KINDS[1:])
    calls = sum(row["calls"] for row in diagnosis["tools"].values())
    lines = [
        f"{recovered + lost} of {count} episodes met an error, and the agent recovered in {recovered}. "
        f"It looped in {diagnosis['looped']}.",
        f"{diagnosis['wasted_calls']} of {calls} tool calls failed or only repeated an earlier one.",
    ]
    if KINDS[0] in costs and recovered + lost:
        total = sum(row["count"] * row["tokens"] for row in costs.values())
        extra = total - count * costs[KINDS[0]]["tokens"]
        lines.append(
            f"Episodes with an error took {abs(extra):,.0f} {'more' if extra >= 0 else 'fewer'} tokens than "
            f"as many without, out of {total:,.0f} in all. They may also be the harder tasks."
        )
    if diagnosis["unlabelled"]:
        lines.append(
            f"{diagnosis['unlabelled']} episodes have no `success` in the log. Those count as recovered "
            "if every tool that failed was later called with success, so silent mistakes go unseen."
        )
    if diagnosis["estimated"]:
        lines.append(f"{diagnosis['estimated']} episodes lack some `usage`, which is reckoned from length.")
    return lines


def _looped(episode: Episode) -> set[str]:
    """Return the tools of calls that failed in the same way twice, or gave the same result three times."""
    same = Counter(
        (step.tool, step.action, step.error)
        for step in episode.steps
        if not step.ok or step.outcome is Outcome.REPEATED
    )
    return {tool for (tool, _, _), times in same.items() if times >= SAME_RESULTS}


def _reason(step: Step) -> tuple[str, str]:
    """Return a step's error, without its values, and its tool, so that like errors count together."""
    text = step.error.strip().rpartition("\n")[2] if step.error.startswith("Traceback") else step.error
    return PARTICULARS.sub("…", one_line(text[:300]))[:80], step.tool


def _means(sums: Counter[str], prices: AgentSettings) -> dict[str, float]:
    read, written = sums["prompt_tokens"], sums["completion_tokens"]
    money = price_of(read, written, prices.input_price, prices.output_price)
    totals = {name: float(sums[name]) for name in ("model_calls", "tool_calls")}
    totals |= {"tokens": read + written, "money": money}
    return {"count": sums["count"]} | {name: total / sums["count"] for name, total in totals.items()}
