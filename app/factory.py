"""Assembles the web application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import metadata
from threading import Event

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline

from app.dependencies import AppState, RateLimiter, authorize_tenant
from app.observability import Metrics, ObservabilityMiddleware
from app.problems import PROBLEM_RESPONSES, install_problem_handlers
from app.routes import health, jobs, lookups, operations, page, resources
from models_store.store import Store
from workers.calls import CallClient
from workers.queues import Queues
from workers.recovery import Recovery
from workers.settings import Settings


def create_app(settings: Settings, store: Store, redis_url: str) -> FastAPI:
    queues = Queues(redis_url, store)
    app_state = AppState(
        settings, store, queues, CallClient(redis_url, queues), RateLimiter(settings), Metrics(store, queues), Event()
    )

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with Recovery(store, queues, settings).run_in_background():
            yield
        await app_state.call_client.close()

    package = metadata("seqaudit")
    app = FastAPIOffline(
        title="seqaudit",
        summary=package["Summary"],
        version=package["Version"],
        redoc_url=None,
        responses=PROBLEM_RESPONSES,
        lifespan=lifespan,
    )
    app.state.app_state = app_state
    app.add_middleware(ObservabilityMiddleware, metrics=app_state.metrics)
    install_problem_handlers(app)
    for router in (
        operations.router,
        resources.models,
        resources.datasets,
        lookups.router,
        jobs.router,
        resources.keys,
    ):
        app.include_router(router, dependencies=[Depends(authorize_tenant)])
    app.include_router(health.router)
    app.include_router(page.router)
    return app
