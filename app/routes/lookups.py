"""Routes that search a dataset's items and read a user's history."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response

from app.dependencies import RequestContext, RequestContextDep
from app.routes.operations import call_short_worker
from models_store.records import Dataset, Model
from workers.lookups import Items, UserHistory

router = APIRouter(prefix="/datasets/{id}", tags=["datasets"])

_MAX_ITEMS = 100
_ModelId = Annotated[str | None, Query(description="the id of a model: omit the items that it does not know")]


async def _call_lookup(
    request: Request, context: RequestContext, kind: str, dataset_id: str, model_id: str | None, spec: dict[str, Any]
) -> Response:
    inputs = {"dataset": (await context.run_lookup(context.repository.get, Dataset, dataset_id)).id}
    if model_id is not None:
        inputs["model"] = (await context.run_lookup(context.repository.get, Model, model_id)).id
    response = await call_short_worker(request, context, kind, inputs, spec, context.settings.max_call_seconds)
    response.headers["Cache-Control"] = "no-store"
    return response


@router.get("/items", response_model=Items)
async def search_items(
    request: Request,
    context: RequestContextDep,
    id: str,
    query: Annotated[str, Query(max_length=200, description="words that the title or the id contains")] = "",
    item: Annotated[list[str] | None, Query(max_length=_MAX_ITEMS, description="ids, instead of a query")] = None,
    limit: Annotated[int, Query(ge=1, le=_MAX_ITEMS)] = 20,
    model: _ModelId = None,
) -> Response:
    """Find items by title or id: exact matches first, then the most popular."""
    spec = {"query": query, "ids": item, "limit": limit}
    return await _call_lookup(request, context, "search_items", id, model, spec)


@router.get("/history", response_model=UserHistory)
async def read_history(
    request: Request,
    context: RequestContextDep,
    id: str,
    user: Annotated[str | None, Query(description="by default, a random user")] = None,
    model: _ModelId = None,
) -> Response:
    """One user's history and next item, with titles. It is not available to a read-only key."""
    if context.key.access == "read":
        raise HTTPException(403, "a read-only key cannot read the histories in a dataset")
    return await _call_lookup(request, context, "read_history", id, model, {"user": user})
