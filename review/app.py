"""Health routes. They need no login, and tell nothing about patients."""

import socket

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from sqlalchemy.exc import SQLAlchemyError

from couchside.errors import InputError
from couchside.settings import Settings
from db.database import Database
from db.heartbeats import Service, announce, missing_services


def make_app(database: Database) -> FastAPI:
    app = FastAPI(title="Couchside", openapi_url=None)

    @app.get("/healthz")
    def alive() -> dict[str, bool]:
        return {"alive": True}

    @app.get("/readyz")
    def ready() -> JSONResponse:
        """200 once a CBCT sent now would be received, adapted on warm models and exported."""
        try:
            waiting_for = [str(service) for service in missing_services(database)]
        except SQLAlchemyError:
            waiting_for = ["database"]
        return JSONResponse(
            {"ready": not waiting_for, "waiting_for": waiting_for}, 503 if waiting_for else 200
        )

    return app


def serve_web(settings: Settings) -> None:
    try:
        port = socket.create_server(("127.0.0.1", settings.http_port))
    except OSError as error:
        raise InputError(f"cannot listen for HTTP on port {settings.http_port}: {error.strerror}") from error
    database = Database(settings)
    announce(database, Service.WEB)
    uvicorn.Server(uvicorn.Config(make_app(database), log_config=None, access_log=False)).run([port])
