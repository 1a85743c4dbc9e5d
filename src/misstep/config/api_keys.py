"""Keys, which a config names by their environment variable."""

import os

from misstep.core.errors import UserError


def api_key(variable: str | None, section: str) -> str:
    """Return the variable's key, or "" if none is named. Errors omit the name, which may itself be a key."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise UserError(
            f"`{section}.api_key_env` names an environment variable that is not set. Set it to the key."
        )
    return key
