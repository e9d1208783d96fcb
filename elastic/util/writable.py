"""Finding out early that a result could not be written."""

import os
import tempfile

from elastic.errors import ConfigError
from elastic.util.printable import printable


def require_writable(path: str, advice: str) -> None:
    """Call it before long work. It neither makes nor changes the file."""
    try:
        if os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        else:
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise ConfigError(f"Cannot write {printable(path)}: {error.strerror}. {advice}") from None
