"""Turns an address into a page, with the report's templates and those of `templates/ui/`."""

import hashlib
import secrets
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.bundled import TEMPLATES
from orchestrator.redaction import redact
from orchestrator.reporting.html.charts import style_classes
from orchestrator.reporting.jinja import FOLDER as REPORT_TEMPLATES
from orchestrator.reporting.jinja import joined_files, page_jinja
from orchestrator.ui.addresses import BadRequestError, NotFoundError, Request, encoded, url
from orchestrator.ui.caching import TimeLimit
from orchestrator.ui.folders import Listing, ServedFolder, cause_of
from orchestrator.ui.pictures import Thumbnails
from orchestrator.ui.rollout_pages import RolloutPages
from orchestrator.ui.run_pages import Page, RunPages

UI_TEMPLATES = TEMPLATES / "ui"
TIME_LIMIT_S = 0.8
RUN_PAGES = ("run", "rollouts", "rollout", "task", "log", "image")


class Response(NamedTuple):
    status: HTTPStatus
    text: str = ""
    media_type: str = "text/html"
    etag: str | None = None
    content: bytes = b""
    """An image, in place of the text."""


class Site:
    def __init__(self, folder: Path, time_limit_s: float = TIME_LIMIT_S) -> None:
        self._served, self._time_limit_s = ServedFolder(folder), time_limit_s
        runs, self._rollouts = RunPages(self._served), RolloutPages(self._served)
        self._pages: dict[str, Callable[[Request, Listing], Page]] = {
            "runs": runs.table,
            "run": runs.run,
            "log": runs.log,
            "sweep": runs.sweep,
            "compare": runs.comparison,
            "rollouts": self._rollouts.groups,
            "rollout": self._rollouts.rollout,
            "task": self._rollouts.task,
            "image": self._image,
        }
        self._thumbnails = Thumbnails(self._served)
        styles = (joined_files(each, "*.css") for each in (REPORT_TEMPLATES, UI_TEMPLATES))
        # The ui's script comes first, since it must see the page before the report's changes it.
        scripts = (joined_files(each, "*.js") for each in (UI_TEMPLATES, REPORT_TEMPLATES))
        self._assets = {
            "/ui.css": Response(HTTPStatus.OK, "\n".join(styles), "text/css"),
            "/ui.js": Response(HTTPStatus.OK, "\n".join(scripts), "text/javascript"),
        }
        self._jinja = page_jinja(UI_TEMPLATES)
        self._jinja.globals |= {"layout": "layout.html.j2", "is_live": True}
        self._jinja.globals |= {"url": url, "encoded": encoded, "style_classes": style_classes}
        self._jinja.filters["encoded"] = encoded
        for template in self._jinja.list_templates(["j2"]):  # or the first page would wait for it
            self._jinja.get_template(template)
        self._salt = secrets.token_hex()

    def respond(self, target: str, known_etag: str | None = None) -> Response:
        """The page of a damaged run gives the cause, and recovers when the run does."""
        if target in self._assets:
            return self._assets[target]
        limit, listing = TimeLimit(self._time_limit_s), self._served.listing()
        request, etag = Request("/", limit), None
        try:
            request = Request(target, limit)
            if request.page == "rollout.json":
                line = self._rollouts.saved_line(request, listing)[1].decode()
                return Response(HTTPStatus.OK, redact(line), "application/json")
            if request.page == "thumbnail":
                is_large = bool(request.choice("size", ["large"]))
                media_type, content = self._thumbnails.get(request, listing, is_large)
                return Response(HTTPStatus.OK, media_type=media_type, content=content)
            page = self._page(request, listing)
            version = ascii((self._salt, target, page.version)).encode()
            if (etag := f'"{hashlib.sha256(version).hexdigest()[:24]}"') == known_etag:
                return Response(HTTPStatus.NOT_MODIFIED, etag=etag)
            context = page.context()
            etag = None if limit.was_reached else etag
            text = self._render(page.template, request, listing, etag, context)
            return Response(HTTPStatus.OK, text, etag=etag)
        except NotFoundError as error:
            status, title, cause = HTTPStatus.NOT_FOUND, "Not found", str(error)
        except BadRequestError as error:
            status, title, cause = HTTPStatus.BAD_REQUEST, "Wrong address", str(error)
        except Exception as error:
            status, title, cause = HTTPStatus.OK, "This cannot be shown", cause_of(error)
        limit.was_reached = False
        context = {"heading": title, "cause": cause}
        return Response(status, self._render("problem.html.j2", request, listing, None, context))

    def _image(self, request: Request, listing: Listing) -> Page:
        self._thumbnails.get(request, listing, is_large=True)  # it says why there is none
        return Page("image.html.j2", None, dict)

    def _page(self, request: Request, listing: Listing) -> Page:
        if not request.page and not request.name:
            request.page = (
                "run" if "" in listing.runs else "sweep" if "" in listing.sweeps else "runs"
            )
        if request.page not in self._pages or (
            request.name and request.page in ("runs", "compare")
        ):
            raise NotFoundError("there is no such page")
        return self._pages[request.page](request, listing)

    def _render(
        self,
        template: str,
        request: Request,
        listing: Listing,
        etag: str | None,
        own: dict[str, Any],
    ) -> str:
        name = request.name
        is_of_run = request.page in RUN_PAGES and name in listing.runs
        sweeps = [each for each in listing.sweeps if is_of_run and name in listing.runs_of(each)]
        return self._jinja.get_template(template).render(
            own,
            request=request,
            served=self._served.path,
            etag=etag,
            run_name=name if is_of_run else None,
            run_title=name.rpartition("/")[2] or self._served.path.name,
            in_sweep=sweeps[-1] if sweeps else None,
        )
