"""What we ask of an object store, and how long we go on asking."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from mindllm.errors import RunError, UserError
from mindllm.heartbeat import Attempt

logger = logging.getLogger(__name__)

ATTEMPTS, MAX_PAUSE_SECONDS = 25, 30.0  # the pauses double from 1 s: ten minutes in all
FIRST_CONTACT_ATTEMPTS = 3  # a store that has never answered is more likely mistyped than down

_T = TypeVar("_T")


class NoAccess(UserError):
    """This machine is not set up for the store. Another may be, so a check goes on without it."""


class Version(NamedTuple):
    """What tells one content of an object from another. A downloaded file carries both figures itself."""

    size: int
    mtime_ns: int


class Fault(NamedTuple):
    cause: str  # never a client's own message, which may quote a key
    status: int | None = None  # of the HTTP answer, if there was one
    remedy: str = ""  # for a fault that is not the store's, and that no second attempt would mend

    @property
    def may_pass(self) -> bool:
        return not self.remedy and (self.status is None or self.status in (408, 429) or self.status >= 500)


class Client(Protocol):
    """An object appears whole or not at all."""

    def list(self, prefix: str, wanted: Callable[[str], bool]) -> dict[str, Version]:
        """The wanted objects whose URLs start with `prefix`."""

    def beneath(self, folder: str) -> Sequence[str]:
        """The URLs of all objects in a folder, at any depth."""

    def download(self, url: str, path: Path) -> None: ...

    def read(self, url: str, start: int, size: int) -> bytes: ...

    def upload(self, path: Path, url: str) -> None: ...

    def copy(self, url: str, target: str) -> None: ...

    def delete(self, url: str) -> None: ...

    def fault(self, error: Exception) -> Fault | None:
        """What an error says about the store, if it is about the store."""


class Store:
    """A client whose requests outlast an outage, and whose errors name a remedy."""

    def __init__(self, client: Client) -> None:
        self._client, self._answers = client, Attempt.here() is not None  # A launcher has been answered.

    def list(self, prefix: str, wanted: Callable[[str], bool]) -> dict[str, Version]:
        return self._ask(f"list {prefix}", lambda: self._client.list(prefix, wanted))

    def beneath(self, folder: str) -> Sequence[str]:
        return self._ask(f"list {folder}", lambda: self._client.beneath(folder))

    def download(self, url: str, path: Path) -> None:
        self._ask(f"download {url}", lambda: self._client.download(url, path))

    def read(self, url: str, start: int, size: int) -> bytes:
        return self._ask(f"download {url}", lambda: self._client.read(url, start, size))

    def upload(self, path: Path, url: str) -> None:
        self._ask(f"upload {url}", lambda: self._client.upload(path, url))

    def copy(self, url: str, target: str) -> None:
        self._ask(f"copy {url}", lambda: self._client.copy(url, target))

    def delete(self, url: str) -> None:
        self._ask(f"delete {url}", lambda: self._client.delete(url))

    def _ask(self, what: str, request: Callable[[], _T]) -> _T:
        import tenacity

        def announce(state: Any) -> None:
            fault = state.outcome.result()
            logger.warning("Cannot %s: %s. Trying again in %g s.", what, fault.cause, state.next_action.sleep)

        def give_up(state: Any) -> NoReturn:
            self._answers = False  # so that the requests of a job that is ending do not each wait as long
            failure = f"Cannot {what}: {state.outcome.result().cause}"
            if answered:
                raise RunError(f"{failure}, even after {state.seconds_since_start:.0f} s of trying.")
            raise NoAccess(f"{failure}. Check S3_ENDPOINT and the network.")

        answered = self._answers
        result: Any = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda result: isinstance(result, Fault) and result.may_pass),
            wait=tenacity.wait_exponential(max=MAX_PAUSE_SECONDS),
            stop=tenacity.stop_after_attempt(ATTEMPTS if answered else FIRST_CONTACT_ATTEMPTS),
            before_sleep=announce,
            retry_error_callback=give_up,
        )(self._attempt, request)
        if isinstance(result, Fault):
            raise UserError(f"Cannot {what}: {result.cause}. {result.remedy or _remedy(result)}")
        return result

    def _attempt(self, request: Callable[[], _T]) -> _T | Fault:
        """A fault is returned, not raised, so that no traceback carries the client's own error."""
        try:
            result = request()
        except Exception as error:
            if (fault := self._client.fault(error)) is None:
                raise
            return fault
        self._answers = True
        return result


def _remedy(fault: Fault) -> str:
    if fault.status in (401, 403):
        return "Check the access key, its secret, its rights to this bucket, and this machine's clock."
    return "Check the URL, and that S3_ENDPOINT is that of the bucket's region."
