"""Client for an OpenAI-compatible chat endpoint, configured only through SEQAUDIT_LLM_* environment variables."""

import hashlib
import json
import re
import threading
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from pydantic import AliasChoices, BaseModel, Field, HttpUrl, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.files import replace_atomically
from seqaudit.core.formatting import quote_value
from seqaudit.core.retry import RetryableError, call_with_retries, get_retryable_error
from seqaudit.core.validation import describe_errors
from seqaudit.operations.extract.result import LanguageModelUsage

_ENV_PREFIX = "SEQAUDIT_LLM_"
_CHARACTERS_PER_TOKEN = 3  # a conservative estimate, for endpoints that report no usage
# Added to a reply's token limit, since a reasoning model's hidden tokens count towards it. A run starts at index 0.
_REASONING_ALLOWANCES = (0, 2048, 16_384)
# OpenAI's reasoning models reject these. They are tried first, as other providers lack max_completion_tokens.
_OPTIONAL_PARAMETERS = ("max_tokens", "temperature")
# Messages with these statuses describe the request. Others can contain the operator's key or account name.
_INVALID_REQUEST_STATUSES = {400, 404, 422}
_INLINE_REASONING = re.compile(r"\A\s*<think>.*?(</think>\s*|\Z)", re.DOTALL)


class EndpointSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_ignore_empty=True)

    url: HttpUrl
    model: str
    key: SecretStr = Field(SecretStr(""))
    concurrency: int = Field(8, ge=1, le=256)
    token_limit: int = Field(5_000_000, ge=1)
    timeout: float = Field(120, gt=0)
    cache: Path | None = None


def load_endpoint_settings() -> EndpointSettings:
    try:
        settings = EndpointSettings()
    except ValidationError as error:
        errors = [{**detail, "loc": [_ENV_PREFIX + str(detail["loc"][0]).upper()]} for detail in error.errors()]
        raise InputError(
            f"generator llm requires the operator to configure an OpenAI-compatible endpoint. {describe_errors(errors)}"
        ) from None
    if not all("!" <= character <= "~" for character in settings.key.get_secret_value()):
        raise InputError(f"{_ENV_PREFIX}KEY must be printable ASCII with no spaces")
    return settings


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None


class _Message(BaseModel):
    content: str | list[_ContentPart | str] | None = None

    def get_text(self) -> str:
        """Return the answer, without any reasoning that precedes it."""
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        texts = (part if isinstance(part, str) else part.text if part.type == "text" else None for part in parts)
        return _INLINE_REASONING.sub("", "".join(filter(None, texts)))


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    total_tokens: int = 0


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _ErrorDetail(BaseModel):
    message: str


class _ErrorResponse(BaseModel):
    error: _ErrorDetail | str = Field(validation_alias=AliasChoices("error", "message", "detail"))


class _RejectedParameterError(Exception):
    """The endpoint's error names the request parameter in `args[0]`."""


class Endpoint:
    """A thread-safe client. Tenants can read its errors, so they contain no URL, key or completion."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.settings, self.usage = settings, LanguageModelUsage(model=settings.model, token_limit=settings.token_limit)
        key = settings.key.get_secret_value()
        self._http = httpx.Client(
            base_url=str(settings.url),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            limits=httpx.Limits(max_connections=settings.concurrency),
        )
        self._lock, self._replies = threading.Lock(), dict[str, str]()
        self._rejected_parameters: set[str] = set()
        self._allowance_index = 0

    def close(self) -> None:
        self._http.close()

    def complete_prompt(self, prompt: str, max_tokens: int) -> str | None:
        """Return the completion of `prompt`, or None if the call could exceed `settings.token_limit`."""
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self.settings.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        cache_key = hashlib.sha256(json.dumps([str(self.settings.url), body]).encode()).hexdigest()
        cache_path = self.settings.cache and self.settings.cache / f"1-{cache_key}.txt"
        cached = (
            cache_path.read_text("utf-8", errors="replace")
            if cache_path and cache_path.is_file()
            else self._replies.get(cache_key)
        )
        if cached and cached.strip():
            with self._lock:
                self.usage.cached_replies += 1
            return cached
        text = self._request_completion(body)
        if text and text.strip():
            self._replies[cache_key] = text
            if cache_path:
                with replace_atomically(cache_path) as path:
                    path.write_text(text, "utf-8", errors="replace")
        return text

    def _request_completion(self, body: dict[str, Any]) -> str | None:
        """Send `body`, and retry if a parameter is rejected or the completion is truncated before any text."""
        prompt_tokens = len(body["messages"][0]["content"].encode(errors="replace")) // _CHARACTERS_PER_TOKEN
        while True:
            with self._lock:
                allowance_index = self._allowance_index
                reply_tokens = body["max_tokens"] + _REASONING_ALLOWANCES[allowance_index]
                request = {name: value for name, value in body.items() if name not in self._rejected_parameters}
                request["max_tokens" if "max_tokens" in request else "max_completion_tokens"] = reply_tokens
                # Reserved before the call, so that concurrent calls cannot exceed token_limit together.
                reserved_tokens = prompt_tokens + reply_tokens
                if self.usage.tokens + reserved_tokens > self.settings.token_limit:
                    self.usage.calls_over_token_limit += 1
                    return None
                self.usage.tokens += reserved_tokens
            try:
                completion = call_with_retries(partial(self._post_request, request))
            except _RejectedParameterError as error:
                with self._lock:
                    self.usage.tokens -= reserved_tokens
                    self._rejected_parameters.add(error.args[0])
                    self._allowance_index = max(self._allowance_index, 1)  # it is a reasoning model
                continue
            choice = completion.choices[0]
            text = choice.message.get_text()
            is_truncated = choice.finish_reason == "length" and not text.strip()
            with self._lock:
                self.usage.calls += 1
                self.usage.tokens += (
                    (completion.usage and completion.usage.total_tokens) or reserved_tokens
                ) - reserved_tokens
                if not is_truncated or allowance_index + 1 == len(_REASONING_ALLOWANCES):
                    return text
                self._allowance_index = max(self._allowance_index, allowance_index + 1)

    def _post_request(self, body: dict[str, Any]) -> _Completion:
        try:
            response = self._http.post("chat/completions", json=body)
        except httpx.RequestError as error:
            raise RetryableError(
                f"cannot reach the language model at {_ENV_PREFIX}URL: {type(error).__name__}"
            ) from None
        if not response.is_success:
            message = f"the language model at {_ENV_PREFIX}URL returned {response.status_code} {response.reason_phrase}"
            if response.status_code in _INVALID_REQUEST_STATUSES:
                for name in _OPTIONAL_PARAMETERS:
                    if name in body and name in response.text:
                        raise _RejectedParameterError(name)
                message += self._quote_error(response)
            error_type = RetryableError if response.is_server_error else SeqauditError
            raise get_retryable_error(response, message) or error_type(message)
        try:
            return _Completion.model_validate_json(response.content)
        except ValidationError:
            raise SeqauditError(
                f"{_ENV_PREFIX}URL did not return a chat completion: check that it ends in /v1"
            ) from None

    def _quote_error(self, response: httpx.Response) -> str:
        """Return the endpoint's own message with the key and host redacted, or "" if the response has none."""
        try:
            error = _ErrorResponse.model_validate_json(response.content).error
        except ValidationError:
            return ""
        message = error if isinstance(error, str) else error.message
        for secret in filter(None, (self.settings.key.get_secret_value(), self.settings.url.host)):
            message = message.replace(secret, "[redacted]")
        return f": {quote_value(message, 300)}"
