"""`seqaudit worker`. The CLI imports this module for --help, so slow imports are deferred."""

from argparse import ArgumentParser, Namespace
from typing import Any

from workers import QueueName


def add_data_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        help="directory that stores models, datasets and jobs (default: ./seqaudit-data)",
    )


def add_service_flags(parser: ArgumentParser) -> None:
    add_data_dir(parser)
    parser.add_argument("--threads", type=int, help="total CPU threads of the workers (default: one per core)")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N (default: auto)")


def add_worker(subparsers: Any) -> None:
    summary = "run workers for a service whose broker is at SEQAUDIT_REDIS_URL"
    parser = subparsers.add_parser("worker", help=summary, description=summary)
    add_service_flags(parser)
    parser.add_argument(
        "--queue",
        action="append",
        choices=[queue_name.value for queue_name in QueueName],
        help="start a worker for this queue; repeatable (default: the same workers as `seqaudit serve`)",
    )
    parser.set_defaults(run=_run_workers)


def _run_workers(args: Namespace) -> int:
    import signal
    from contextlib import suppress

    from models_store.store import Store
    from seqaudit.core.errors import InputError
    from workers.broker import wait_for_broker
    from workers.logging_config import start_logging
    from workers.pool import run_worker_pool
    from workers.processes import interrupt_on_termination
    from workers.settings import Settings

    settings = Settings.load(data_dir=args.data_dir, device=args.device, threads=args.threads)
    if settings.redis_url is None:
        raise InputError("set SEQAUDIT_REDIS_URL to the broker that `seqaudit serve` uses")
    start_logging(settings.log_level)
    interrupt_on_termination()
    with suppress(KeyboardInterrupt):
        Store.open(settings).database.engine.dispose()
        wait_for_broker(settings.redis_url)
        with run_worker_pool(settings, settings.redis_url, [QueueName(name) for name in args.queue or ()]):
            print(f"Serving queues {', '.join(args.queue or QueueName)}. Press Ctrl-C to stop.", flush=True)
            while True:
                signal.pause()
    return 0
