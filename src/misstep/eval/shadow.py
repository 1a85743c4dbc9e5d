"""What a record from shadow mode says about switching to the pair."""

import heapq
from collections import Counter
from typing import Any

from misstep.core.values import one_line, shorten
from misstep.eval.diagnosis import SHOWN, Tables
from misstep.eval.summary import percent
from misstep.types.cost import price_of
from misstep.types.episode import Episode
from misstep.types.settings import AgentSettings

THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
CHARS = 80


class Agreement:
    def __init__(self, prices: AgentSettings) -> None:
        self._prices, self._totals = prices, Counter[str]()
        self._taken = {threshold: Counter[str]() for threshold in THRESHOLDS}
        self._doubted: list[tuple[float, str, str, str]] = []

    def add(self, episode: Episode) -> None:
        if not (origin := episode.origin) or not origin.comparisons:
            return
        self._totals.update(turns=1, turns_agreed=int(all(each.agrees for each in origin.comparisons)))
        calls = max(1, episode.cost.model_calls)
        for each in origin.comparisons:
            read, written = each.usage or (
                episode.cost.prompt_tokens // calls,
                episode.cost.completion_tokens // calls,
            )
            for threshold, taken in self._taken.items():
                if each.confidence >= threshold:
                    taken.update(requests=1, agreed=int(each.agrees), read=read, written=written)
        if (review := origin.review) and review.verdict:
            self._totals.update(reviewed=1, doubted=int(not review.is_solved))
            if not review.is_solved:
                row = review.score, episode.id, _brief(episode.task.goal), _brief(review.advice)
                self._doubted = heapq.nsmallest(SHOWN, [*self._doubted, row])

    def result(self) -> dict[str, Any] | None:
        if not (every := self._taken[0.0])["requests"]:
            return None
        prices = self._prices.input_price, self._prices.output_price
        thresholds = [
            {
                "threshold": threshold,
                "share": taken["requests"] / every["requests"],
                "agreement": taken["agreed"] / taken["requests"] if taken["requests"] else None,
                "tokens_saved": taken["read"] + taken["written"],
                "money_saved": price_of(taken["read"], taken["written"], *prices),
            }
            for threshold, taken in self._taken.items()
        ]
        return {key: self._totals[key] for key in ("turns", "turns_agreed", "reviewed", "doubted")} | {
            "requests": every["requests"],
            "agreement": every["agreed"] / every["requests"],
            "thresholds": thresholds,
            "most_doubted": [
                dict(zip(("score", "id", "goal", "advice"), row, strict=True)) for row in self._doubted
            ],
        }


def tables(result: dict[str, Any]) -> Tables:
    savings = [
        (
            f"{row['threshold']:g}",
            percent(row["share"]),
            percent(row["agreement"]),
            f"{row['tokens_saved']:,}",
            f"{row['money_saved']:.3g}" if row["money_saved"] else "-",
        )
        for row in result["thresholds"]
    ]
    doubts = [(row["goal"], percent(row["score"]), row["advice"]) for row in result["most_doubted"]]
    columns = "confidence from", "requests", "agreement", "tokens saved", "money saved"
    every: Tables = {
        "If the pair took the requests that it is sure of": (columns, savings),
        "What the critic doubts": (("goal", "solved", "advice"), doubts),
    }
    return {title: table for title, table in every.items() if table[1]}


def sentences(result: dict[str, Any]) -> list[str]:
    lines = [
        f"The pair would have made the same move on {percent(result['agreement'])} of {result['requests']} "
        f"requests, and all through {result['turns_agreed']} of {result['turns']} turns. "
        "Another move may be right too."
    ]
    doubts = f"The critic doubts {result['doubted']} of the {result['reviewed']} turns that it reviewed."
    return lines + [doubts] * bool(result["reviewed"])


def _brief(text: str) -> str:
    return shorten(one_line(text), CHARS)
