"""Progress counters and the progress bar, which goes to standard error."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from chunkseg.console import console

LOG_INTERVAL_S = 60
RECENT_EVENT_COUNT = 200
SECONDS_PER_UNIT = {"days": 86400, "h": 3600, "min": 60}

DASHBOARD_NAME = "chunkseg"  # of the scheduler's plugin, its events and its page


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives at least 2, such as "90 s" or "2.5 h"."""
    unit = next((unit for unit, unit_s in SECONDS_PER_UNIT.items() if seconds >= 2 * unit_s), "s")
    value = seconds / SECONDS_PER_UNIT.get(unit, 1)
    return f"{value:.1f} {unit}" if value < 10 else f"{value:.0f} {unit}"


def compute_rate_per_minute(times: Sequence[float]) -> float | None:
    """Return the rate of events at the ascending `times` in seconds, or None if they span no time."""
    duration_s = times[-1] - times[0] if times else 0
    return 60 * (len(times) - 1) / duration_s if duration_s > 0 else None


@dataclass
class ProgressCounter:
    """The progress of one stage through its subjects. Only the recent times and failures are kept."""

    title: str
    total_count: int
    done_count: int = 0
    failed_count: int = 0
    failures: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=RECENT_EVENT_COUNT))
    times: deque[float] = field(default_factory=lambda: deque([time.monotonic()], maxlen=RECENT_EVENT_COUNT))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def remaining_count(self) -> int:
        return self.total_count - self.done_count - self.failed_count

    def record_result(self, subject_name: str, failure: str) -> None:
        """Count a subject as failed for the reason `failure`, or as done if that is empty."""
        self.times.append(time.monotonic())
        if failure:
            self.failed_count += 1
            self.failures.append((subject_name, failure))
        else:
            self.done_count += 1

    def to_dict(self) -> dict[str, object]:
        """Return the fields that the dashboard's template shows."""
        rate, remaining_count = compute_rate_per_minute(self.times), self.remaining_count
        return {
            "id": self.id,
            "title": self.title,
            "total": self.total_count,
            "done": self.done_count,
            "failed": self.failed_count,
            "left": remaining_count,
            "failures": list(self.failures),
            "rate": rate,
            "time_left": format_duration(60 * remaining_count / rate) if rate and remaining_count else "",
        }


@contextmanager
def open_progress_bar(title: str, total_count: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield the function that advances it by one of `total_count` steps.

    If standard error is not a terminal, the bar is printed every `LOG_INTERVAL_S`.
    """
    columns = (
        "{task.description:<22}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=300) as bar:
        task_id = bar.add_task(title, total=total_count)
        last_log_time = time.monotonic()

        def advance_bar() -> None:
            nonlocal last_log_time
            bar.advance(task_id)
            if not console.is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_S:
                last_log_time = time.monotonic()
                console.print(bar.get_renderable())

        yield advance_bar
