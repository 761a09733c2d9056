"""The scheduler plugin that serves the cohort's page on Dask's dashboard, and evicts old spans."""

import time
from functools import cache
from typing import Any

import jinja2
from distributed import Scheduler, SchedulerPlugin
from distributed.spans import Span
from tornado.web import RequestHandler

from chunkseg.execution.progress import DASHBOARD_NAME

MAX_STAGE_COUNT = 12
MAX_SPAN_COUNT = 200
SPAN_EXPIRY_S = 30  # workers report on a span for some seconds after its last task
HEARTBEAT_TIMEOUT_S = 30


class CohortPlugin(SchedulerPlugin):
    """Collects the events of `Executor.publish_progress`, and serves them at /chunkseg."""

    name = DASHBOARD_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.stages: dict[str, dict[str, Any]] = {}
        route = (f"/{DASHBOARD_NAME}", _CohortPageHandler, {"plugin": self})
        scheduler.http_application.add_handlers(".*", [route])
        pages = _get_navigation(scheduler)["pages"]
        if DASHBOARD_NAME not in pages:
            pages.insert(0, DASHBOARD_NAME)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == DASHBOARD_NAME:
            self.stages[msg["id"]] = msg | {"update_time": time.monotonic()}
            self.stages = dict(list(self.stages.items())[-MAX_STAGE_COUNT:])
            self._evict_old_spans()

    def _evict_old_spans(self) -> None:
        """Dask never frees a span or its task groups, so its memory would grow with the cohort."""
        root_spans = self.scheduler.extensions["spans"].root_spans
        subject_spans = [span for span in root_spans if span.id.startswith(DASHBOARD_NAME)]
        for span in subject_spans[:-MAX_SPAN_COUNT]:
            has_live_tasks = any(group.name in self.scheduler.task_groups for group in span.groups)
            if not has_live_tasks and time.time() - span.stop >= SPAN_EXPIRY_S:
                self._remove_span(span)

    def _remove_span(self, span: Span) -> None:
        extension = self.scheduler.extensions["spans"]
        del extension.spans[span.id]
        extension.root_spans.remove(span)
        for index, key in (
            (extension.spans_search_by_name, span.name),
            (extension.spans_search_by_tag, span.name[0]),
        ):
            index[key].remove(span)
            if not index[key]:
                del index[key]
        for computation in self.scheduler.computations:
            computation.groups -= span.groups


class _CohortPageHandler(RequestHandler):
    def initialize(self, plugin: CohortPlugin) -> None:
        self.plugin = plugin

    def get(self) -> None:
        scheduler = self.plugin.scheduler
        stages = [stage | {"stopped": _is_stopped(stage)} for stage in reversed(self.plugin.stages.values())]
        navigation = _get_navigation(scheduler)
        self.write(_load_template().render(navigation, stages=stages, workers=len(scheduler.running)))


def _is_stopped(stage: dict[str, Any]) -> bool:
    return stage["left"] > 0 and time.monotonic() - stage["update_time"] > HEARTBEAT_TIMEOUT_S


def _get_navigation(scheduler: Scheduler) -> dict[str, Any]:
    """Return the template variables of the dashboard's top bar. A scheduler may have no dashboard."""
    if not scheduler.http_application.applications:
        return {"pages": []}
    from distributed.dashboard.scheduler import template_variables

    return template_variables(scheduler)


@cache
def _load_template() -> jinja2.Template:
    loaders = [jinja2.PackageLoader(package) for package in ("chunkseg.execution", "distributed.http")]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    return environment.get_template("cohort.html")
