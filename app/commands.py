"""`seqaudit serve`, `demo` and `keys`. The CLI imports this module for --help, so other imports are deferred."""

from argparse import Namespace
from typing import Any

from workers.commands import add_data_dir, add_service_flags


def add_serve(subparsers: Any) -> None:
    summary = "start the HTTP service, with its broker and workers"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port (default: %(default)s)")
    add_service_flags(parser)
    parser.add_argument("--no-workers", action="store_true", help="start no workers; run `seqaudit worker` separately")
    parser.set_defaults(run=_run_serve)


def add_demo(subparsers: Any) -> None:
    summary = "train a small model on generated data, then attack and audit it over HTTP"
    subparsers.add_parser("demo", help=summary, description=summary).set_defaults(run=_run_demo)


def add_keys(subparsers: Any) -> None:
    summary = "create, list and revoke the service's API keys"
    keys_parser = subparsers.add_parser("keys", help=summary, description=summary)
    subcommands = keys_parser.add_subparsers(required=True, dest="action")
    create_parser = subcommands.add_parser("create", help="create a key and print it; it is shown only once")
    list_parser = subcommands.add_parser("list", help="show every key's name, tenant and access")
    revoke_parser = subcommands.add_parser("revoke", help="revoke a key, effective from its next request")
    for parser in (create_parser, revoke_parser):
        parser.add_argument("name", help="the key's name in lists and logs")
    create_parser.add_argument(
        "--tenant", default="default", help="the tenant that it can access (default: %(default)s)"
    )
    access = create_parser.add_mutually_exclusive_group()
    access.add_argument("--read-only", dest="access", action="store_const", const="read", help="allow only GET")
    access.add_argument("--metrics", dest="access", action="store_const", const="metrics", help="allow only /metrics")
    for parser in (create_parser, list_parser, revoke_parser):
        add_data_dir(parser)
        parser.set_defaults(run=_run_keys)


def _run_keys(args: Namespace) -> int:
    from models_store.keys import create_key, list_keys, revoke_key
    from models_store.store import Store
    from workers.settings import Settings

    store = Store.open(Settings.load(data_dir=args.data_dir), allow_create=False)
    if args.action == "create":
        print(create_key(store, args.name, args.tenant, args.access or "write"))
    elif args.action == "revoke":
        revoke_key(store, args.name)
    else:
        for key in list_keys(store):
            print(key.name, key.tenant, "revoked" if key.revoked_at else key.access, key.created_at.date(), sep="\t")
    return 0


def _run_serve(args: Namespace) -> int:
    from app.server import run_service
    from workers.settings import Settings

    settings = Settings.load(data_dir=args.data_dir, device=args.device, threads=args.threads)
    run_service(settings, args.host, args.port, with_workers=not args.no_workers)
    return 0


def _run_demo(_args: Namespace) -> int:
    from app.demo import run_demo

    run_demo()
    return 0
