"""report.html: one file with nothing to fetch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from misstep.core.errors import UserError
from misstep.core.files import write_text
from misstep.data.episode_files import read_episodes
from misstep.eval import diagnosis, hierarchy_summary, shadow, summary
from misstep.eval.report import charts, episodes
from misstep.run_folder import RunFolder
from misstep.types.episode import Episode
from misstep.types.settings import AgentSettings

SHOWN = 400
"""The viewer holds this many episodes of each source."""


def write_report(run: RunFolder, overrides: Sequence[str] = ()) -> None:
    """Write a run's report.html. A run that has not finished gets its curves so far."""
    metrics, results = run.metrics(), run.results()
    arms = sorted(results["arms"], key=lambda arm: arm != "trained") if results else []
    steps = [line for line in metrics if line["stage"] == "rl"]
    last = [
        line["step"] for line in [line for line in steps if line.get("repair_success") is not None] or steps
    ][-1:]
    sources = {arm: _read(run, f"eval-{arm}") for arm in arms}
    sources |= {f"RL step {step}": _read(run, f"step-{step}") for step in last}
    html = _template("page").render(
        name=run.path.resolve().name,
        config=run.config(overrides),
        results=results,
        summary=summary,
        money=hierarchy_summary,
        charts=charts.charts(metrics),
        costs=charts.cost_chart(results) if results else None,
        width=charts.WIDTH,
        height=charts.HEIGHT,
        failures=episodes.failures(sources.get("trained", [])),
        sources=[[name, [*map(episodes.shown, group[:SHOWN])]] for name, group in sources.items() if group],
    )
    write_text(run.report_file, html)


def write_comparison(path: Path, results: dict[str, Any]) -> None:
    write_text(path, _template("comparison").render(results=results, summary=summary))


def write_diagnosis(
    path: Path, source: Path, prices: AgentSettings
) -> tuple[dict[str, Any], list[str], diagnosis.Tables]:
    """Write the report on a file of episodes, and return its figures, sentences and tables.

    The viewer holds the first episodes with an error, and the first without.
    """
    kept: dict[str, list[dict[str, Any]]] = {"with an error": [], "with none": []}

    agreement = shadow.Agreement(prices)

    def read() -> Iterator[Episode]:
        for episode in read_episodes(source):
            agreement.add(episode)
            group = kept["with none" if all(step.ok for step in episode.steps) else "with an error"]
            group += [episodes.shown(episode)] if episode.steps and len(group) < SHOWN else []
            yield episode

    diagnosed = diagnosis.diagnose(read(), prices)
    if not diagnosed.get("episodes"):
        raise UserError(f"{source}: holds no episodes. Write some with `misstep import`.")
    sentences, tables = diagnosis.sentences(diagnosed), diagnosis.tables(diagnosed)
    if watched := agreement.result():
        diagnosed["shadow"] = watched
        sentences, tables = shadow.sentences(watched) + sentences, shadow.tables(watched) | tables
    html = _template("diagnosis").render(
        name=source.name,
        sentences=sentences,
        tables=tables,
        sources=[[name, group] for name, group in kept.items() if group],
    )
    write_text(path, html)
    return diagnosed, sentences, tables


def _template(name: str) -> Template:
    pages = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    return pages.get_template(f"{name}.html.jinja")


def _read(run: RunFolder, name: str) -> list[Episode]:
    path = run.episodes_file(name)
    return list(read_episodes(path)) if path.exists() else []
