"""Runs the whole service: the store, a broker, the workers and the web server."""

import gc
import socket
from contextlib import ExitStack, suppress
from typing import Any

import uvicorn
from filelock import FileLock, Timeout

from models_store.keys import ensure_first_key
from models_store.store import Store
from seqaudit.core.errors import InputError
from workers.broker import run_embedded_broker, wait_for_broker
from workers.logging_config import start_logging
from workers.pool import run_worker_pool
from workers.processes import interrupt_on_termination
from workers.settings import Settings

ADDRESS_PREFIX = "Listening on "


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        app: Any = self.config.app
        app.state.app_state.shutdown_event.set()  # ends event streams, which would exhaust the drain timeout
        await super().shutdown(sockets)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None


def _print_startup_message(listener: socket.socket, store: Store, new_key: str | None) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Data directory: {store.directory}")
    if new_key:
        print(f"API key (shown only this once): {new_key}")
    print(f"{ADDRESS_PREFIX}{url} (docs at /docs; Ctrl-C stops)", flush=True)


def run_service(settings: Settings, host: str, port: int, *, with_workers: bool) -> None:
    if not with_workers and settings.redis_url is None:
        raise InputError("--no-workers needs SEQAUDIT_REDIS_URL to name a broker that external workers can reach")
    start_logging(settings.log_level)
    interrupt_on_termination()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(_create_listener(host, port))
        store = Store.open(settings)
        stack.callback(store.database.engine.dispose)
        try:
            stack.enter_context(FileLock(store.directory / "serve.lock", blocking=False))
        except Timeout:
            raise InputError(f"another `seqaudit serve` is using {store.directory}") from None
        stack.callback(store.scratch.remove_abandoned)

        redis_url = settings.redis_url or stack.enter_context(run_embedded_broker())
        wait_for_broker(redis_url)
        if with_workers:
            stack.enter_context(run_worker_pool(settings, redis_url))

        from app.factory import create_app  # deferred, to overlap with the workers' import of torch

        app = create_app(settings, store, redis_url)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=settings.drain_seconds
        )
        # The first key is shown only once, so create it after every step that can fail.
        _print_startup_message(listener, store, ensure_first_key(store, settings.api_key))
        gc.freeze()  # otherwise a full collection traverses every imported object during a request
        _Server(config).run([listener])
