"""API keys. Only an unsalted SHA-256 hash is stored, which is safe because keys are long and random."""

import hashlib
import re
import secrets
from collections.abc import Sequence

from sqlalchemy import select

from models_store.errors import ConflictError, NotFoundError
from models_store.records import DEFAULT_TENANT, Access, ApiKey, get_utc_now
from models_store.store import Store
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

FIRST_KEY = "first"
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _generate_key() -> str:
    return f"sqa_{secrets.token_urlsafe(32)}"


def ensure_first_key(store: Store, configured_key: str | None) -> str | None:
    """Replace the first key with `configured_key`, if given. Otherwise, if no key exists, generate and return one."""
    with store.transaction() as session:
        query = select(ApiKey) if configured_key is None else select(ApiKey).filter_by(sha256=_hash_key(configured_key))
        if session.scalar(query.limit(1)):
            return None  # so a revoked key stays revoked
        key = configured_key or _generate_key()
        first_key = ApiKey(
            name=FIRST_KEY, sha256=_hash_key(key), tenant=DEFAULT_TENANT, access="write", revoked_at=None
        )
        session.merge(first_key)
    return None if configured_key else key


def create_key(store: Store, name: str, tenant: str, access: Access) -> str:
    for text in (name, tenant):
        if not _NAME_PATTERN.fullmatch(text):
            raise InputError(f"{quote_value(text)} is not a valid name: use up to 64 letters, digits and . _ @ -")
    key = _generate_key()
    with store.transaction() as session:
        if name == FIRST_KEY or session.get(ApiKey, name) is not None:
            raise ConflictError(f"the key name {name} is already taken: choose another")
        session.add(ApiKey(name=name, sha256=_hash_key(key), tenant=tenant, access=access))
    return key


def revoke_key(store: Store, name: str) -> None:
    with store.transaction() as session:
        if (key := session.get(ApiKey, name)) is None:
            raise NotFoundError(f"there is no key named {quote_value(name)}")
        key.revoked_at = key.revoked_at or get_utc_now()


def list_keys(store: Store) -> Sequence[ApiKey]:
    with store.read_session() as session:
        return session.scalars(select(ApiKey).order_by(ApiKey.tenant, ApiKey.name)).all()


def find_key(store: Store, key: str) -> ApiKey | None:
    """Return the record for `key`, or None if it is unknown or revoked."""
    sha256 = _hash_key(key)
    return store.database.read_cached(
        (ApiKey, sha256), lambda session: session.scalar(select(ApiKey).filter_by(sha256=sha256, revoked_at=None))
    )
