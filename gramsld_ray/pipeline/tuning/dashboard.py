"""optuna-dashboard on loopback, for a search in any storage."""

from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard

from gramsld_ray.errors import GramsldError
from gramsld_ray.pipeline.tuning.journal import open_journal
from gramsld_ray.runs.directory import RunDirectory

# The page may contact no other host, in any version of optuna-dashboard.
_CONTENT_SECURITY_POLICY = ("Content-Security-Policy", "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:")


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def create_dashboard_server(run: RunDirectory, port: int) -> WSGIServer:
    """Return a server that is bound but not yet serving. `port` 0 selects a free port."""
    dashboard = optuna_dashboard.wsgi(open_journal(run, writable=False))

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        # Prevents DNS rebinding, by which a website could read the study.
        if urlsplit(f"//{request.get('HTTP_HOST')}").hostname not in ("127.0.0.1", "localhost"):
            respond("403 Forbidden", [])
            return []
        return dashboard(
            request, lambda status, headers, *rest: respond(status, [*headers, _CONTENT_SECURITY_POLICY], *rest)
        )

    try:
        return make_server("127.0.0.1", port, application, _Server, _QuietHandler)
    except (OSError, OverflowError) as error:
        raise GramsldError(f"Cannot listen on port {port} ({error}); choose another with --port.") from None
