import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from misstep.data.episode_files import write_episodes
from misstep.eval.report import write_report
from misstep.eval.report.charts import cost_chart
from misstep.eval.summary import answers
from misstep.rollouts.metrics import measure
from misstep.rollouts.rates import rate
from misstep.run_folder import RunFolder
from scenes import FORGETFUL, RIGHT, SOLVED, failed, play, shop, shop_task

MARKUP = "</script><img src=x onerror=\"document.title='obeyed'\">"
FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync"""


def results(verdicts=1.0, **intervals):
    comparisons = [
        {
            "arm": "warm_start" if name == "base" else "trained",
            "baseline": name,
            "difference": sum(ends) / 2,
            "ci95": ends,
        }
        for name, ends in ({"base": [0.1, 0.3], "warm_start": [0.1, 0.3]} | intervals).items()
    ]
    arms = {
        name: {"success": 0.5, "verdict_accuracy": verdicts} for name in ("base", "warm_start", "trained")
    }
    return {"arms": arms, "comparisons": comparisons}


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (results(first_attempt=[0.2, 0.3], blind_retry=[0.1, 0.2]), ["Yes", "Yes"]),
        (results(first_attempt=[0.2, 0.3], blind_retry=[-0.01, 0.2]), ["Yes", "Inconclusive"]),
        (results(first_attempt=[0.2, 0.3], no_critic=[-0.2, -0.1]), ["Yes", "No"]),
        (results(first_attempt=[0.2, 0.3]), ["Yes", "Inconclusive"]),
        (results(base=[-0.1, 0.1], warm_start=[-0.1, 0.1]), ["Inconclusive", "Not measured"]),
        (
            results(None, base=[-0.1, 0.1], warm_start=[-0.3, -0.1], blind_retry=[0.1, 0.2]),
            ["No", "Not measured"],
        ),
    ],
)
def test_the_plain_answers_claim_no_more_than_the_intervals_show(found, words):
    assert [answer.word for answer in answers(found)] == words


@pytest.mark.parametrize("step", [0, 3])
def test_rl_is_given_a_part_only_if_the_bundle_holds_one_of_its_steps(step):
    assert ("GRPO" in answers(results() | {"step": step})[0].reason) == bool(step)


@pytest.mark.parametrize(
    ("price", "unit", "middle"), [(1, "cost per task", 150), (0, "large calls per task", 75)]
)
def test_the_cost_chart_spreads_the_models_lead_over_its_height(price, unit, middle):
    def arm(solved, calls, cost):
        spent = {"large_calls_per_task": calls, "cost_per_task": price * cost}
        return rate([task < solved for task in range(200)]) | spent

    arms = {"small_alone": arm(140, 0, 1), "hierarchy": arm(160, 1, 2), "large_alone": arm(170, 4, 4)}
    chart = cost_chart({"arms": arms, "hierarchy": {"sweep": {"curve": [arms["hierarchy"]]}}})
    assert (chart.unit, chart.bottom, chart.top) == (unit, 0.6, 0.9)
    assert [point.y for point in chart.points.values()] == [80, 40, 20]
    assert [chart.points["hierarchy"][:2]] == chart.curve == [(middle, 40)]


@pytest.fixture
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in [*FLAGS.split(), *(["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.mark.slow
def test_the_report_answers_first_and_its_viewer_filters_and_explains_episodes(
    browser, finished_run, tmp_path
):
    run, runner = RunFolder(shutil.copytree(finished_run, tmp_path / "run")), shop()
    episodes = [
        play(runner, shop_task().model_copy(update={"goal": MARKUP, "tags": [MARKUP]}), RIGHT, SOLVED),
        play(runner, shop_task(), FORGETFUL, failed(), '4. ship($1, "Rome")', SOLVED),
    ]
    write_episodes(run.episodes_file("eval-trained"), episodes)
    stored = run.results()
    stored["arms"]["trained"] = measure(episodes)
    run.eval_file.write_text(json.dumps(stored))
    write_report(run)
    browser.get(run.report_file.as_uri())

    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    assert texts("h2")[0].startswith("Did training help?")
    assert (texts("#episode h3"), texts("img"), browser.title) == ([MARKUP], [], "misstep: run")
    Select(browser.find_element("id", "result")).select_by_value("rescued")
    assert texts("#count") == ["1 of 2"]
    assert (len(texts(".graph .node")), len(texts(".graph line")), len(texts(".graph .repair"))) == (4, 3, 1)
    assert texts(".change") == ['new calls: ship($1, "Rome")', "now met: ship Rome"]
    assert "advice: ship Rome" in texts("#episode pre")[0]
    browser.find_element("id", "words").send_keys("no such words")
    assert texts("#episode") == ["No episode matches."]
    assert browser.get_log("browser") == []
