"""Text for the terminal."""

import io
import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from misstep.core.values import as_json
from misstep.render.log import log_line
from misstep.types.episode import Episode
from misstep.types.task import Cannot


def printable(text: str) -> str:
    """Escape control characters from tasks or tools, so that they are shown and not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(columns):
        grid.add_column(column, justify="right" if index else "left")
    for row in rows:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=132, markup=False, color_system=None).print(grid)
    return text.getvalue().rstrip()


def trace(episode: Episode) -> str:
    lines = []
    for attempt in episode.attempts:
        turn = episode.turns[attempt.turn] if attempt.turn is not None else None
        by = f" by {turn.model}" if turn and turn.model else ""
        lines.append(
            f"Attempt {attempt.index + 1}{by}" + (f": {attempt.milestone}" if attempt.milestone else "")
        )
        lines += [f"  {log_line(step, 200)}" for step in episode.steps_of(attempt)] or ["  (no steps)"]
        if reflection := episode.reflection_on(attempt):
            lines += [f"    {line}" for line in str(reflection).split("\n")]
    lines.append(
        f"Stopped: {episode.stop}" + (f" ({why})" if (why := episode.excluded or episode.reason) else "")
    )
    lines.append(f"Status: {episode.status}")
    if isinstance(episode.answer, Cannot):
        lines.append(f"Declined: {episode.answer}")
    elif episode.answer is not None:
        lines.append(f"Answer: {as_json(episode.answer)}")
    return "\n".join(lines)
