"""Which errors of an object store pass by themselves, and how long they are waited out."""

import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from pyarrow import ArrowException

from elastic.util.credentials import without_credentials

logger = logging.getLogger(__name__)

T = TypeVar("T")
LIMIT_S = 60.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 8.0
_limit_s = ContextVar("limit_s", default=LIMIT_S)
_jitter = random.SystemRandom()  # the global generator is the Task's, and seeded alike everywhere

# pyarrow gives a store's error code only as text.
_PASSING = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|AWS Error UNKNOWN \(HTTP status (408|409|429|500|502|503|504)\)"
    r"|AWS Error NETWORK_CONNECTION(?!.*curlCode: (60|77)\b)"  # but not a bad certificate
    r"|AWS Error NO_SUCH_UPLOAD"  # an upload was completed, and the answer was lost
    r"|errors when deleting objects(?s:.*)(internal error|reduce your request rate)"
    r"|cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|ABORTED)"
)


def is_passing(error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError | ArrowException) and bool(_PASSING.search(str(error)))


@contextlib.contextmanager
def limited(seconds: float) -> Iterator[None]:
    """Retry for that long in this thread, in place of `LIMIT_S`. pyarrow's retries come on top."""
    token = _limit_s.set(seconds)
    try:
        yield
    finally:
        _limit_s.reset(token)


class Backoff:
    """The attempts at one operation. It gives up once failures and pauses have taken `LIMIT_S`."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def progressed(self) -> None:
        """A long attempt calls it as it goes, so that its useful time does not count."""
        self._since = time.monotonic()

    def run(self, work: Callable[[], T], passing: Callable[[Exception], bool] = is_passing) -> T:
        left_s = _limit_s.get()
        ceiling_s = _FIRST_PAUSE_S
        while True:
            self.progressed()
            try:
                return work()
            except Exception as error:
                if not passing(error):
                    raise
                left_s -= time.monotonic() - self._since
                if left_s <= 0:
                    if isinstance(error, OSError):
                        raise
                    raise OSError(str(error)) from error  # as GCS's throttling is not
                pause_s = min(_jitter.uniform(ceiling_s / 2, ceiling_s), left_s)
                logger.info("Trying again in %.1f s: %s", pause_s, without_credentials(str(error)))
            time.sleep(pause_s)
            left_s -= pause_s
            ceiling_s = min(2 * ceiling_s, _LONGEST_PAUSE_S)


def retrying(work: Callable[[], T], passing: Callable[[Exception], bool] = is_passing) -> T:
    return Backoff().run(work, passing)
