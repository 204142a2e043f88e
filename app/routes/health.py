"""Liveness and readiness probes, which require no key, and metrics."""

from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from app.dependencies import AppStateDep, authorize_operator
from models_store.errors import UnavailableError
from seqaudit.core.errors import SeqauditError

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """Liveness: the web process responds."""
    return {"status": "ok"}


@router.get("/readyz")
def is_ready(app_state: AppStateDep) -> dict[str, str]:
    """Readiness: the database, the storage and the broker respond, and every queue has a worker."""
    try:
        app_state.store.check_health()
    except SeqauditError as error:
        raise UnavailableError(str(error)) from None
    if unserved_queues := app_state.queues.list_unserved():
        raise UnavailableError(f"no worker serves these queues: {', '.join(unserved_queues)}")
    return {"status": "ok"}


@router.get("/metrics", dependencies=[Depends(authorize_operator)], response_class=PlainTextResponse)
def read_metrics(app_state: AppStateDep) -> Response:
    """Prometheus metrics. They span all tenants, so they require the first key or a key created with `--metrics`."""
    return Response(generate_latest(app_state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
