"""Running one episode. Training, evaluation and `misstep run` all come through here.

route ─► the strategy, once or for each milestone ─► if unsure, the large model ─► if stuck, a person
"""

from collections.abc import Mapping
from dataclasses import replace

from misstep.agents.agent import FullAgent
from misstep.agents.native import calls_in
from misstep.agents.spec import RolloutSpec
from misstep.agents.state import EpisodeState, Round
from misstep.agents.strategies import CONTROLS, STOPS, STRATEGIES, Strategy, find_strategy
from misstep.agents.transcript import Question
from misstep.config.schema import Config
from misstep.core.values import one_line
from misstep.render import plan as prompts
from misstep.render.log import log_line
from misstep.render.matches import items_of
from misstep.types.cost import current_cost
from misstep.types.episode import CRITIC, HANDED_BACK, LARGE, PERSON, PLANNER, ROUTER, Attempt, Episode, Stop
from misstep.types.protocols import Environment, Halt, Paused, Policy, Unavailable, Watcher
from misstep.types.reflection import Cause, Reflection
from misstep.types.routing import DIRECT, LARGE_ROUTE, ROUTES, SMALL, Routing, confidence_in, words_of
from misstep.types.task import Cannot, Task

LOW_VALUE = "low_value"
"""Tasks with this tag are worth neither a reflection nor the large model."""
UNSURE = Reflection(cause=Cause.MISSING_STEP, advice="do whatever is still missing, if anything is")
ROUTE_TOKENS = 16
SHOWN_CHARS = 400
"""A person who is asked for advice sees this much of each result."""


class Loop:
    def __init__(self, config: Config) -> None:
        self.config, self.name, self.settings = config, config.strategy, config.agent
        self.strategy = find_strategy(config.strategy)
        self.executors = {
            name: find_strategy(source, f"hierarchy.executors.{name}")
            for name, source in config.hierarchy.executors.items()
        }

    async def run(
        self,
        spec: RolloutSpec,
        env: Environment,
        policies: Mapping[str, Policy],
        watcher: Watcher | None = None,
    ) -> Episode:
        state = EpisodeState(spec, env, policies, self.config, watcher)
        episode = state.episode
        episode.strategy = spec.strategy or self.name
        current_cost.set(episode.cost)
        try:
            try:
                await self._solve(spec, FullAgent(state))
            except Halt as halt:
                episode.stop, episode.reason = halt.stop, str(halt)
            except Paused as pause:
                episode.stop, episode.reason = Stop.PAUSED, str(pause)
            await state.end_attempt()
        except Unavailable as error:
            episode.stop, episode.excluded = Stop.BROKEN, str(error)
        if episode.stop not in (Stop.FINISHED, Stop.GAVE_UP, Stop.PAUSED, *HANDED_BACK) and episode.attempts:
            episode.best = max(episode.attempts, key=lambda attempt: _promise(episode, attempt)).index
        episode.task = spec.task
        return episode

    async def _solve(self, spec: RolloutSpec, agent: FullAgent) -> None:
        state, episode = agent.state, agent.state.episode
        is_cheap = LOW_VALUE in spec.task.tags and spec.is_whole
        routing = spec.routing and spec.routing.for_goal(spec.task.goal)
        episode.route = spec.route or (await self._route(state, routing) if routing else "")
        if is_cheap and not spec.route:
            episode.route = SMALL if episode.route == LARGE_ROUTE else episode.route
        if is_cheap and not spec.strategy and CRITIC in self.strategy.roles:
            episode.strategy = "plan_solve"
        strategy = self._strategy_of(episode)
        state.reviews_changes &= CRITIC in strategy.roles
        state.may_screen = bool(routing and routing.screen) and CRITIC in self.strategy.roles
        if episode.route == LARGE_ROUTE:
            strategy = await _escalate(agent, spec.task)
        else:
            if routing and episode.route == SMALL and not is_cheap:
                state.plan_threshold = routing.plan_threshold
                state.change_threshold = routing.change_threshold
            splits = self.settings.milestones and spec.is_whole and strategy is self.strategy
            if episode.steps:
                await _take_over(agent, strategy)
            else:
                await _by_milestones(agent, strategy, spec.is_split if spec.script else splits)
            state.plan_threshold = 0.0
            is_unsure = routing and not is_cheap and confidence_in(episode) < routing.threshold
            is_over = episode.stop in (Stop.OUT_OF_BUDGET, *HANDED_BACK)
            may_spend = not is_over and state.transcript.offers(LARGE[PLANNER])
            if state.transcript.is_scripted(*LARGE.values()) or (is_unsure and may_spend):
                strategy = await _escalate(agent, spec.task)
        while episode.stop in (Stop.LOOPING, Stop.ESCALATED) and (reply := await _ask_person(state)):
            advice = Reflection(advice=reply)
            await _play(agent, strategy, Round(len(episode.attempts), advice, cast=state.round.cast))

    def _strategy_of(self, episode: Episode) -> Strategy:
        """Return the episode's strategy. Code is never loaded from a path that a stored episode names."""
        by_route = self.executors | {DIRECT: CONTROLS["first_attempt"]}
        return by_route.get(episode.route) or (CONTROLS | STRATEGIES).get(episode.strategy, self.strategy)

    async def _route(self, state: EpisodeState, routing: Routing) -> str:
        routes = ROUTES | {name: executor.run.__doc__ or name for name, executor in self.executors.items()}
        if not state.transcript.has(LARGE[PLANNER]):
            del routes[LARGE_ROUTE]
        question = Question(ROUTER, prompts.router_prompts(state.goal, routes), ROUTE_TOKENS)
        if turn := await state.transcript.ask_aside(question, ROUTER):
            state.episode.asides.append(turn)
            return next((route for route in routes if words_of(route) == words_of(turn.text)), SMALL)
        return routing.router.choose(state.goal, list(routes)) if routing.router else SMALL


async def _play(agent: FullAgent, strategy: Strategy, new: Round) -> None:
    episode, agent.state.round = agent.state.episode, new
    try:
        episode.stop = await strategy.run(agent)
        episode.reason = episode.reflections[-1].advice if episode.reflections else ""
        if episode.stop is Stop.FINISHED and isinstance(episode.answer, Cannot):
            episode.reason = str(episode.answer)
    except Halt as halt:
        episode.stop, episode.reason = halt.stop, str(halt)


async def _take_over(agent: FullAgent, strategy: Strategy) -> None:
    """Go on from calls that were made before this run, in a new attempt, so that no change is repeated."""
    state, episode, settings = agent.state, agent.state.episode, agent.state.settings
    state.plan_threshold, review = 0.0, None
    if len(episode.steps) > settings.max_attempts * (settings.max_plan_steps + 1):
        raise Halt(Stop.OUT_OF_BUDGET, f"not solved in {len(episode.steps)} calls")
    has_erred = episode.has_erred(episode.attempts[-1])
    if CRITIC in strategy.roles and (has_erred or not state.is_native):
        review = await agent.critique()
        if review.next in STOPS:
            episode.stop, episode.reason = STOPS[review.next], review.advice
            return
    # Only an attempt that ended in an error is spent.
    await _play(agent, strategy, Round(start=int(not has_erred), advice=review))


async def _by_milestones(agent: FullAgent, strategy: Strategy, is_split: bool) -> None:
    """Run the strategy on the goal, or on each milestone if it is split.

    Training takes a goal whole: a milestone is planned like a hinted plan, and checked like any other.
    """
    state, episode = agent.state, agent.state.episode
    listed = await state.checklist(CRITIC if CRITIC in strategy.roles else PLANNER) if is_split else ""
    items = list(dict.fromkeys(items_of(listed)))
    if len(items) < 2:
        await _play(agent, strategy, state.round)
        return
    for count, item in enumerate(items, 1):
        state.shelf = replace(state.shelf, size=state.settings.max_tools, wanted=(item,), kept=frozenset())
        advice = Reflection(cause=Cause.MISSING_STEP, advice=item)
        milestone_round = Round(
            len(episode.attempts), advice, tuple(items[:count]), is_partial=count < len(items)
        )
        await _play(agent, strategy, milestone_round)
        if episode.stop is not Stop.FINISHED or isinstance(episode.answer, Cannot):
            break
    state.shelf = replace(state.shelf, wanted=(state.goal,))


async def _replay(state: EpisodeState, task: Task) -> None:
    """Make all the calls of the large model's log in one attempt, as it made them, whatever they meet."""
    episode, turns = state.episode, state.transcript.recorded(LARGE[PLANNER], task)
    state.round = Round(len(episode.attempts), cast=LARGE)
    episode.stop, episode.reason = Stop.OUT_OF_ATTEMPTS, "the log ends with no reply"
    for turn in turns:
        assert turn.message
        place = len(episode.turns) - 1
        if not turn.continues:
            await state.begin_attempt(place)
        message = replace(turn.message, turn=place)
        await state.run(calls_in(message, False, state), place if turn.continues else None, message)
        if not message.calls:
            episode.stop, episode.reason = Stop.FINISHED, ""


async def _escalate(agent: FullAgent, task: Task) -> Strategy:
    """Let the large model go on from the log and the last reflection, and return its strategy."""
    state, episode = agent.state, agent.state.episode
    if state.transcript.is_recorded(LARGE[PLANNER]):
        if episode.is_untouched:  # The log cannot answer for a state that it never saw.
            await _replay(state, task)
        return STRATEGIES["plan_solve"]
    # The record of an attempt that passed the screen has only the small critic's review.
    has_critic = state.transcript.has(LARGE[CRITIC]) or state.transcript.is_to_come(CRITIC)
    strategy = STRATEGIES["reflect" if has_critic else "plan_solve"]
    state.round = Round(len(episode.attempts), cast=LARGE)
    reflection = episode.reflection_on(episode.attempts[-1]) if episode.attempts else None
    has_concluded = episode.stop in (Stop.FINISHED, Stop.GAVE_UP) or (reflection and reflection.overruled)
    if has_critic and episode.attempts and (_is_unread(episode) or has_concluded):
        reflection = await agent.critique()  # What is in doubt is the verdict, and it may have been right.
        if STOPS.get(reflection.next) in (Stop.FINISHED, Stop.GAVE_UP):
            episode.stop, episode.reason = STOPS[reflection.next], reflection.advice
            return strategy
    if _is_unread(episode) and not state.transcript.is_scripted(LARGE[PLANNER]):
        if has_critic:  # Neither review could be read.
            episode.stop = Stop.ESCALATED
            return strategy
        reflection = UNSURE
    await _play(
        agent,
        strategy,
        replace(state.round, advice=UNSURE if reflection and reflection.is_solved else reflection),
    )
    return strategy


def _is_unread(episode: Episode) -> bool:
    """Return whether something was changed, and the last review has no verdict on it."""
    review = episode.reflection_on(episode.attempts[-1]) if episode.attempts else None
    return bool(review and not review.verdict) and any(step.may_have_written for step in episode.steps)


async def _ask_person(state: EpisodeState) -> str:
    if not state.transcript.offers(PERSON):
        return ""
    episode = state.episode
    log = [log_line(step, state.settings.max_result_chars or SHOWN_CHARS) for step in episode.steps]
    text = "\n".join([state.goal, *log, f"Stuck: {episode.reason or episode.stop}. What should be done?"])
    turn = await state.transcript.ask(Question(PERSON, [[{"role": "user", "content": text}]], 1))
    return one_line(turn.text)


def _promise(episode: Episode, attempt: Attempt) -> tuple[bool, float, bool, int]:
    """Rank an attempt without a grade: by its scope, its review, its errors, and then its lateness."""
    reflection, ran = episode.reflection_on(attempt), not episode.has_erred(attempt)
    return not attempt.milestone, reflection.score if reflection else 0.0, ran, attempt.index
