"""Read the chat template that a user names. The trainer uses this too."""

from importlib import resources
from pathlib import Path

from prefdata.errors import PrefdataError


def read_template(path: str) -> str:
    if path == "plain":
        return resources.files("prefdata.tokens").joinpath("plain.jinja").read_text("utf-8")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PrefdataError(
            f"Cannot read the chat template {path[:200]}: {getattr(error, 'strerror', error)}. "
            "Name a UTF-8 Jinja file, or `plain`."
        ) from error
