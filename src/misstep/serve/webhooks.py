"""Telling a job's owner, in a way that they can verify."""

import hashlib
import hmac
import json
import os
import time
from typing import Any

import httpx2

from misstep.config.schema import Serve
from misstep.core.errors import UserError

SECONDS = 10.0


def secret_of(settings: Serve) -> str:
    secret = os.environ.get(settings.webhook_secret_env, "")
    if settings.webhook_hosts and not secret:
        raise UserError(f"Webhooks are signed, so set {settings.webhook_secret_env} to a secret.")
    return secret


def check_allowed(address: str, settings: Serve) -> None:
    try:
        url = httpx2.URL(address)
    except httpx2.InvalidURL:
        raise UserError("`webhook` is not a URL.") from None
    host = url.netloc.decode().lower()
    if (
        url.scheme not in ("http", "https")
        or url.userinfo
        or host not in map(str.lower, settings.webhook_hosts)
    ):
        raise UserError(
            f"`webhook` must be an http(s) URL at a host in `serve.webhook_hosts`, and {host!r} is not."
        )


async def deliver(address: str, event: str, data: dict[str, Any], settings: Serve) -> bool:
    """Post a signed event, and return whether it was accepted.

    A redirect is not followed, since it could lead to any host.
    """
    check_allowed(address, settings)
    body, now = json.dumps(data), int(time.time())
    signature = hmac.new(secret_of(settings).encode(), f"{event}.{now}.{body}".encode(), hashlib.sha256)
    headers = {
        "Content-Type": "application/json",
        "Misstep-Id": event,
        "Misstep-Timestamp": str(now),
        "Misstep-Signature": signature.hexdigest(),
    }
    try:
        client = httpx2.AsyncClient(timeout=SECONDS, follow_redirects=False)
        async with client, client.stream("POST", address, content=body, headers=headers) as response:
            return response.is_success
    except httpx2.HTTPError:
        return False
