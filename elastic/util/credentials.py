"""Keeping the credentials in a URI out of messages and files."""

import re

_USERINFO = re.compile(r"(?<=://)[^/\s:@]*:[^\s@]{0,2048}@|(?:(?<=http://)|(?<=https://))[^/\s@]+@")
_QUERY = re.compile(
    r"(?i)(?<=[?&;])([\w-]{0,40}(?:sig|signature|token|key|secret|password|credential)=)[^&;\s]*"
)


def without_credentials(text: str) -> str:
    """Drop the `user:password@` of any URI in the text, and secret values from its query."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text)) if "://" in text else text
