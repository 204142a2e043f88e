"""The routes' dependencies: application state, authentication and rate limits, resolved before any body is read."""

import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from threading import Event
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer
from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage
from limits.aio.strategies import FixedWindowRateLimiter

from app.observability import Metrics
from models_store.errors import RateLimitError
from models_store.keys import FIRST_KEY, find_key
from models_store.records import ApiKey
from models_store.repository import TenantRepository
from models_store.store import Store
from workers.calls import CallClient
from workers.queues import Queues
from workers.settings import Limits, Settings


class RateLimiter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rate = RateLimitItemPerMinute(limits.max_requests_per_minute)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._open_request_counts: Counter[str] = Counter()

    @asynccontextmanager
    async def track_request(self, tenant: str) -> AsyncIterator[None]:
        if not await self._limiter.hit(self._rate, tenant):
            window = await self._limiter.get_window_stats(self._rate, tenant)
            limit = self._limits.describe_limit("max_requests_per_minute", "requests in a minute")
            raise RateLimitError(f"you have made {limit}", max(1, math.ceil(window.reset_time - time.time())))
        if self._open_request_counts[tenant] >= self._limits.max_open_requests:
            raise RateLimitError(f"you have {self._limits.describe_limit('max_open_requests', 'requests open')}", 1)
        self._open_request_counts[tenant] += 1
        try:
            yield
        finally:
            self._open_request_counts[tenant] -= 1


@dataclass(frozen=True)
class AppState:
    settings: Settings
    store: Store
    queues: Queues
    call_client: CallClient
    rate_limiter: RateLimiter
    metrics: Metrics
    shutdown_event: Event

    async def run_lookup[T](self, lookup: Callable[..., T], *arguments: Any) -> T:
        """Run a lookup by key: inline with SQLite, where reads never block and cost less than a thread."""
        return lookup(*arguments) if self.store.database.is_embedded else await run_in_threadpool(lookup, *arguments)


@dataclass(frozen=True)
class RequestContext(AppState):
    key: ApiKey
    repository: TenantRepository  # scoped to the caller's tenant


async def _get_app_state(request: Request) -> AppState:
    return request.app.state.app_state


AppStateDep = Annotated[AppState, Depends(_get_app_state)]


class _ApiKeyScheme(HTTPBearer):
    """The security scheme is itself the dependency, because FastAPI resolves nested dependencies again at each use."""

    def __init__(self) -> None:
        super().__init__(scheme_name="HTTPBearer", auto_error=False)

    async def authenticate(self, request: Request) -> ApiKey:
        app_state, credentials = request.app.state.app_state, await super().__call__(request)
        key = await app_state.run_lookup(find_key, app_state.store, credentials.credentials) if credentials else None
        if key is None:
            detail = "the key is not valid" if credentials else "send the header `Authorization: Bearer KEY`"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        request.state.caller = {"tenant": key.tenant, "key_name": key.name}
        return key


class _TenantAuthorization(_ApiKeyScheme):
    async def __call__(self, request: Request) -> AsyncIterator[RequestContext]:  # type: ignore[override]
        key, app_state = await self.authenticate(request), request.app.state.app_state
        if key.access == "metrics":
            raise HTTPException(403, "the key is only for /metrics")
        if key.access == "read" and request.method != "GET":
            raise HTTPException(403, "the key is read-only")
        async with app_state.rate_limiter.track_request(key.tenant):
            repository = TenantRepository(app_state.store, key.tenant, app_state.settings)
            yield RequestContext(**vars(app_state), key=key, repository=repository)


class _OperatorAuthorization(_ApiKeyScheme):
    async def __call__(self, request: Request) -> None:  # type: ignore[override]
        key = await self.authenticate(request)
        if key.access != "metrics" and key.name != FIRST_KEY:
            raise HTTPException(
                403, "this route requires the first key, or a key from `seqaudit keys create NAME --metrics`"
            )


authorize_tenant, authorize_operator = _TenantAuthorization(), _OperatorAuthorization()
RequestContextDep = Annotated[RequestContext, Depends(authorize_tenant)]
