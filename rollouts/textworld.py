"""Four TextWorldExpress games, with the settings and seeds of arXiv 2210.07382's behaviour cloning.

Episodes share one Java process. A game is its seed and its commands, so it is replayed when its turn comes.
"""

import threading
from functools import cache, lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

from misstep import UserError, tool

GAMES = {
    "mapreader": "",
    "arithmetic": "",
    "sorting": "",
    "twc": "numLocations=1,numItemsToPutAway=1,includeDoors=0,limitInventorySize=0",
}
SEEDS = {"train": range(400), "dev": range(10_000, 10_025), "test": range(20_000, 20_100)}
GOLD_PATHS = 100
MOST_COMMANDS = 20
IN_GOAL = {"look around", "task"}
"""Gold paths open with these commands, which show only what the goal already holds."""
_lock = threading.Lock()


class View(NamedTuple):
    observation: str
    commands: list[str]
    score: float
    is_over: bool


class Game:
    def reset(self, game: str, fold: str, seed: int) -> None:
        self._game, self._played, self._count = (game, fold, seed), (), 0
        self.done = False

    @tool(idempotent=True)  # So that a repair may walk the same way again.
    def act(self, command: str) -> str:
        """Give the game one command, such as `take coin`, and read what happens."""
        self._count += 1
        self.done = self._count >= MOST_COMMANDS
        if command not in (allowed := self._view.commands):
            raise ValueError(f"not a command here. Choose from: {', '.join(sorted(allowed))}")
        self._played += (command,)
        self.done |= self._view.is_over
        return self._view.observation

    def get_reward(self) -> float:
        return self._view.score

    def snapshot(self) -> dict[str, float]:
        """Only the score is graded, whatever the route."""
        return {"score": self._view.score}

    @property
    def _view(self) -> View:
        return _view_after(*self._game, self._played)


def train() -> list[dict[str, Any]]:
    return _tasks("train")


def dev() -> list[dict[str, Any]]:
    return _tasks("dev")


def test() -> list[dict[str, Any]]:
    return _tasks("test")


def _tasks(fold: str) -> list[dict[str, Any]]:
    return [task_for(game, fold, seed) for seed in SEEDS[fold] for game in GAMES]


def task_for(game: str, fold: str, seed: int) -> dict[str, Any]:
    has_path = fold == "train" and seed < GOLD_PATHS
    with _lock:
        seen, details = _engine().reset(seed, fold, game, GAMES[game], generateGoldPath=has_path)
        path = _engine().getGoldActionSequence() if has_path else []
    path = dropwhile(IN_GOAL.__contains__, path)
    calls = [line for command in path for line in ("...", f"act({command!r})")][1:]
    return {
        "id": f"{game}-{seed}",
        "goal": f"{details['taskDescription']}\n{seen.strip()}",
        "setup": {"game": game, "fold": fold, "seed": seed},
        "tags": [game],
    } | ({"solution": calls} if calls else {})


@lru_cache(maxsize=50_000)
def _view_after(game: str, fold: str, seed: int, commands: tuple[str, ...]) -> View:
    with _lock:
        _, details = _engine().reset(seed, fold, game, GAMES[game])
        for command in commands:
            *_, details = _engine().step(command)
    score = max(0.0, details["score"])
    return View(details["observation"].strip(), details["validActions"], score, details["done"])


@cache
def _engine() -> Any:
    try:
        from textworld_express import TextWorldExpressEnv

        return TextWorldExpressEnv()
    except (ModuleNotFoundError, FileNotFoundError):
        raise UserError(
            'TextWorldExpress needs `java` on the path. Install that, and run: pip install ".[textworld]"'
        ) from None
