"""A client for OpenAI or a compatible server, and what its failures mean. No message holds the key."""

import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import openai

from ...errors import LakectlError
from ...runtime.timeouts import usable_timeout

_OPENAI = "https://api.openai.com/v1"
_RETRIES = 4
_QUOTA_CODES = re.compile(r"insufficient_quota|credit_balance_exhausted|billing_\w+|\w*(spend|usage)_limit_exceeded")
_NEEDED_HEADERS = re.compile(r"host|authorization|accept.*|connection|content-.*|transfer-encoding|user-agent")


class UnansweredError(LakectlError):
    """The server gave no answer, even after retries. Asking again later may well succeed."""


class RateLimitedError(UnansweredError):
    """The server wants fewer calls, and none for `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def connect(
    base_url: str | None, timeout: float, api_key_env: str | None = None, retry_rate_limits: bool = True
) -> openai.OpenAI:
    """The user's OpenAI settings, the key above all, go only to the endpoint that those settings name.

    Another server gets a key only if `api_key_env` names the environment variable that holds one.
    """
    own_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI
    url = base_url or own_url
    is_own = _endpoint(url) == _endpoint(own_url)
    if api_key_env:
        if not (key := _read_key(api_key_env)):  # the name is not quoted, since it may be the key itself
            raise LakectlError(
                "The environment variable that --api-key-env names is not set. Set it to the server's key, "
                "and give --api-key-env its name, such as VLLM_API_KEY."
            )
    else:
        key = _read_key("OPENAI_API_KEY") if is_own else ""
    if not key and is_own and own_url == _OPENAI:
        raise LakectlError("OPENAI_API_KEY is not set. Set it, give --base-url a server of your own, or use --local.")
    key = key or "none"  # the client insists on one
    hooks: dict[str, list[Any]] = {
        "request": [partial(_drop_account_headers, _endpoint(own_url)[:3] if is_own else None)],
        "response": [partial(_forbid_retry, retry_rate_limits)],
    }
    return openai.OpenAI(
        base_url=url,
        api_key=key,
        # OPENAI_CUSTOM_HEADERS may hold an Authorization header, which would otherwise replace the key.
        default_headers={"Authorization": f"Bearer {key}"} if api_key_env or not is_own else None,
        timeout=usable_timeout(timeout),
        max_retries=_RETRIES,
        http_client=openai.DefaultHttpxClient(event_hooks=hooks),
    )


def without_key(text: object, client: openai.OpenAI) -> str:
    """Servers quote a refused key, whole or masked."""
    said = str(text).replace(client.api_key, "[key]") if len(client.api_key) > 5 else str(text)
    return re.sub(r"\bsk-[\w*-]{6,}", "[key]", said)


def is_quota_error(text: object) -> bool:
    return bool(_QUOTA_CODES.search(str(text)))


@contextmanager
def api_errors(client: openai.OpenAI) -> Iterator[None]:
    """The cause is cut off each error, since a traceback would print it with whatever the server said."""
    host = client.base_url.netloc.decode()
    try:
        yield
    except openai.APIConnectionError as error:
        said = without_key(error, client)
        raise UnansweredError(f"{host} gave no answer: {said} Check that it is running.") from None
    except openai.APIStatusError as error:
        said, status = without_key(error.message, client)[:600], error.status_code
        if is_quota_error(error.body):
            raise LakectlError(f"The quota at {host} is used up. Add credit or raise the limit. {said}") from None
        if status in (401, 403):
            raise LakectlError(
                f"{host} refuses the key, or got none. OPENAI_API_KEY goes only to OpenAI, or to OPENAI_BASE_URL if "
                f"that is set. For another server, give --api-key-env the variable that holds its key. {said}"
            ) from None
        if status == 429 and "request too large" in said.lower():  # no amount of waiting makes room for it
            raise UnansweredError(
                f"One call is over the account's rate limit at {host}. Lower --max-completion-tokens. {said}"
            ) from None
        if status == 429:
            retry_after = _retry_after(error.response.headers)
            raise RateLimitedError(f"{host} kept refusing calls as too many. {said}", retry_after) from None
        if status in (408, 409) or status >= 500:
            raise UnansweredError(f"{host} kept failing. {said}") from None
        raise LakectlError(f"{host} refuses the request. Check the model's name and --base-url. {said}") from None


def _endpoint(url: str) -> tuple[str, str, int, str]:
    """The scheme, host, port and path, so that two spellings of one address are equal."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and "@" not in url and url.isprintable():
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            return parts.scheme, parts.hostname, port, parts.path.rstrip("/")
    raise LakectlError(
        "Give --base-url or OPENAI_BASE_URL as http://HOST:PORT/v1. "
        "A key goes in an environment variable, which --api-key-env names."
    )


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise LakectlError(f"{variable} holds a line break or another character that no key has. Set it again.")
    return key


def _drop_account_headers(own_server: tuple | None, request: Any) -> None:
    """The client adds the user's organisation, project and custom headers to every request, a redirected one too.

    It drops only the key by itself when a redirect leads to another server.
    """
    if _endpoint(f"{request.url.scheme}://{request.url.netloc.decode()}")[:3] != own_server:
        for name in [name for name in request.headers if not _NEEDED_HEADERS.fullmatch(name)]:
            del request.headers[name]


def _forbid_retry(retry_rate_limits: bool, response: Any) -> None:
    """An empty quota has the status of a rate limit, which the client would wait out."""
    if response.status_code == 429 and (not retry_rate_limits or is_quota_error(response.read())):
        response.headers["x-should-retry"] = "false"


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds, from a header that holds milliseconds, seconds or a date."""
    for name, in_a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / in_a_second):
                return seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0.0
