"""The web service: the review page, its API, and health routes that tell nothing about patients."""

import socket
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import SQLAlchemyError

from couchside.errors import InputError
from couchside.settings import Settings
from db.database import Database
from db.heartbeats import Service, announce, missing_services
from db.models import Role
from review import (
    accounts,
    acts,
    cases,
    corrections,
    course,
    department,
    errors,
    metrics,
    records,
    report,
    schemas,
)
from review.access import Configuration, Store, identify, router_for
from review.guard import Guard

_STATIC = Path(__file__).with_name("static")


def make_app(database: Database, settings: Settings | None = None) -> FastAPI:
    app = FastAPI(
        title="Couchside",
        version=version("couchside"),
        description=f"```\n{schemas.__doc__}```",
        openapi_url=None,  # with it go the documentation pages, which load scripts from other hosts
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.database, app.state.settings = database, settings or Settings.model_validate({})
    course.rules_at_start(app.state.settings.rules)
    app.add_middleware(Guard, settings=app.state.settings)
    errors.install(app)

    @app.get("/healthz", tags=["open"])
    def alive() -> dict[str, bool]:
        """200 while the web process lives."""
        return {"alive": True}

    @app.get("/readyz", tags=["open"])
    def ready(database: Store) -> JSONResponse:
        """200 once a CBCT sent now would be received, adapted on warm models and exported."""
        try:
            waiting_for = missing_services(database)
        except SQLAlchemyError:
            waiting_for = ["database"]
        return JSONResponse(
            {"ready": not waiting_for, "waiting_for": waiting_for}, 503 if waiting_for else 200
        )

    @app.get("/metrics", include_in_schema=False, dependencies=[Depends(identify)])
    def figures(database: Store, settings: Configuration) -> Response:
        return Response(metrics.exposition(database, settings), media_type=metrics.MEDIA_TYPE)

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    about = router_for(Role.VIEWER)

    @about.get("/openapi.json")
    def schema() -> dict[str, Any]:
        """This schema. Each operation's tag is the role that it needs."""
        return app.openapi()

    for module in (accounts, cases, acts, course, department, corrections, records, report):
        for router in module.ROUTERS:
            app.include_router(router)
    app.include_router(about)
    app.mount("/static", StaticFiles(directory=_STATIC))
    return app


def make_server(database: Database, settings: Settings) -> uvicorn.Server:
    tls = settings.https
    return uvicorn.Server(
        uvicorn.Config(
            make_app(database, settings),
            log_config=None,
            access_log=False,  # a search holds a patient's name
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
    )


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.http_host else socket.AF_INET
    try:
        port = socket.create_server((settings.http_host, settings.http_port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen for HTTP on port {settings.http_port}: {error.strerror}") from error
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return port


def serve_web(settings: Settings) -> None:
    port, database = listen(settings), Database(settings)
    server = make_server(database, settings)
    announce(database, Service.WEB)
    server.run([port])
