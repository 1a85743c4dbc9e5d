"""Which model gets a goal: what a run has fitted on its dev tasks, and a bundle keeps."""

import math

from pydantic import BaseModel

from misstep.core.keys import digest
from misstep.types.episode import HANDED_BACK, Episode, Stop
from misstep.types.familiarity import Familiarity, words_in

DIRECT, SMALL, LARGE_ROUTE = "direct", "small", "large"
HANDED_OVER = "handed_over"
"""The small model began, and passed the task on in place of its first change."""
ALWAYS = 1.01
"""Every confidence is below this threshold."""
ROUTES = {
    DIRECT: "one plan by the small model, unchecked",
    SMALL: "the small model, with checks and repairs",
    LARGE_ROUTE: "the large model",
}


class Router(BaseModel):
    """The router predicts each route's success less its cost, linearly from the words of the goal."""

    routes: list[str]
    bias: list[float]
    weights: dict[str, list[float]]

    def choose(self, goal: str, open_routes: list[str]) -> str:
        rows = [self.bias, *(self.weights[word] for word in words_of(goal) if word in self.weights)]
        worth = dict(zip(self.routes, map(sum, zip(*rows, strict=True)), strict=True))
        return max((route for route in self.routes if route in open_routes), key=worth.__getitem__)


class Prospects(BaseModel):
    """This predicts the large model's chance of solving a goal, linearly from its hashed words."""

    bias: float
    weights: dict[str, float]

    def chance(self, goal: str) -> float:
        return min(1.0, max(0.0, self.bias + sum(self.weights.get(key, 0) for key in hashed_words(goal))))


class Routing(BaseModel):
    threshold: float = 0.5
    """An episode that ends with less confidence than this is escalated."""
    plan_threshold: float = 0.0
    """A first plan with less probability than this is never run, and the large model gets the goal."""
    change_threshold: float = 0.0
    """A first change with less confidence than this is never made, and the large model goes on."""
    screen: bool = False
    """The small critic reads the large planner's work first, and the large critic only what it doubts."""
    router: Router | None = None
    prospects: Prospects | None = None
    """With this, each threshold is for the mean of the confidence and the large model's chance of failing."""
    familiarity: Familiarity | None = None
    """With this, the large model gets an unfamiliar goal whatever the confidence."""

    def for_goal(self, goal: str) -> "Routing":
        """Return the routing with the thresholds that this goal's bare confidences are compared with."""
        if self.familiarity and not self.familiarity.knows(goal):
            return self.model_copy(update={"plan_threshold": ALWAYS, "familiarity": None, "prospects": None})
        if not self.prospects:
            return self
        failing = 1 - self.prospects.chance(goal)
        names = ("threshold", "plan_threshold", "change_threshold")
        bare = {name: max(0.0, 2 * getattr(self, name) - failing) for name in names}
        return self.model_copy(update={**bare, "prospects": None})


def words_of(goal: str) -> list[str]:
    return sorted(set(words_in(goal)))


def hashed_words(goal: str) -> list[str]:
    """Return one of 4,096 keys for each word, so that a bundle gives away no name from a user's logs."""
    return sorted({digest(word)[:3] for word in words_of(goal)})


def plan_probability(episode: Episode) -> float:
    """Return the probability that the small planner gave its first reply, or 1 if that is not known."""
    return math.exp(sum(episode.turns[0].logprobs)) if episode.turns else 1.0


def confidence_in(episode: Episode) -> float:
    """Return the agent's probability that it has solved the task, or -1 if it asked for a larger model."""
    reflection = episode.reflection_on(episode.attempts[-1]) if episode.attempts else None
    if episode.stop is Stop.ESCALATED and not (reflection and reflection.overruled):
        return -1.0
    return reflection.score if reflection else float(episode.stop in (Stop.FINISHED, *HANDED_BACK))
