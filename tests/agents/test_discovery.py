from misstep import Task
from misstep.agents.spec import RolloutSpec
from misstep.algorithms.examples import Examples
from scenes import SOLVED, Scripted, failed, runner_for

ABOUT = {
    "getWeatherForecast": "Tomorrow's outlook for a city.",
    "book_flight": "Reserve seats on a plane.",
    "hotel.reserve": "Rent a room for some nights.",
    **{f"filler_{number}": "Does nothing of note." for number in range(200)},
}


class Catalogue:
    def list_tools(self):
        return [{"name": name, "description": about} for name, about in ABOUT.items()]

    def call_tool(self, name, arguments):
        self.last = name


def shown(prompt):
    return [line.partition("(")[0] for line in prompt.split("\n") if line.partition("(")[0] in ABOUT]


def run(goal, planner, critic, size=1):
    runner = runner_for(Catalogue, f"agent.max_tools={size}")
    runner.run([RolloutSpec(Task(goal=goal, answer=1))], {"planner": planner, "critic": critic})
    return [shown(prompt) for prompt in planner.prompts]


def test_the_likeliest_tools_are_shown_whatever_the_form_of_their_words():
    assert run("forecasts of the weather", Scripted(""), Scripted(SOLVED)) == [["getWeatherForecast"]]
    [both] = run("booking flights and renting rooms", Scripted(""), Scripted(SOLVED), size=2)
    assert sorted(both) == ["book_flight", "hotel.reserve"]


def test_a_goal_with_no_known_word_still_gets_tools():
    assert len(run("?", Scripted(""), Scripted(SOLVED), size=3)[0]) == 3


def test_a_wrong_tool_widens_the_search_with_the_critics_advice():
    critic = Scripted(failed(cause="wrong_tool", advice="rent a room"), SOLVED)
    first, second = run("book a stay", Scripted("book_flight()", ""), critic)
    assert (first, sorted(second)) == (["book_flight"], ["book_flight", "hotel.reserve"])


def test_an_invented_tool_widens_it_with_its_name_and_other_mistakes_do_not():
    assert "hotel.reserve" in run("book it", Scripted("find_hotel()", ""), Scripted(failed(), SOLVED))[1]
    assert run("book it", Scripted("book_flight()", ""), Scripted(failed(), SOLVED))[1] == ["book_flight"]


def test_a_solution_is_never_taught_without_its_tool_on_show():
    task = Task(goal="the weather", solution=["hotel.reserve()"])
    [example] = Examples(runner_for(Catalogue, "agent.max_tools=2")).plan(task)
    assert shown(example.prompt[0]["content"]) == ["getWeatherForecast", "hotel.reserve"]
