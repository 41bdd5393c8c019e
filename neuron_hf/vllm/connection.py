"""HTTP to the server. Every wait has an end, and only `retrying` tries again."""

import http.client
import json as jsonlib
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from neuron_hf import log

ATTEMPTS = 4
FIRST_PAUSE = 1.0  # seconds; it doubles with each attempt
_BUSY = (408, 429)

T = TypeVar("T")


class ServerError(RuntimeError):
    """The run cannot go on with this server."""


class Refused(ServerError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Interrupted(Exception):
    """A fault that may pass."""


class Response(NamedTuple):
    status_code: int
    text: str

    def json(self) -> Any:
        return jsonlib.loads(self.text)


class Connection:
    """`get` and `post` answer as those of a `requests.Session` do, which is what TRL's client calls."""

    def __init__(self, base_url: str, timeout: float) -> None:
        parts = urllib.parse.urlsplit(base_url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"vllm_server_base_url={base_url!r} is not an address like 'http://localhost:8000'.")
        if timeout <= 0:
            raise ValueError(f"vllm_server_timeout={timeout} leaves the server no time. Give it a number of seconds.")
        self.base_url = base_url.rstrip("/")
        self.timeout = timeout
        self._allowance = 0.0

    def get(self, url: str, params: dict[str, str] | None = None) -> Response:
        return self._send(urllib.request.Request(f"{url}?{urllib.parse.urlencode(params)}" if params else url))

    def post(self, url: str, json: Any = None) -> Response:
        body = jsonlib.dumps(json or {}).encode()
        return self._send(urllib.request.Request(url, body, {"Content-Type": "application/json"}))

    def ask(self, route: str, body: Any = None) -> Any:
        """GET without a body, and POST with one."""
        url = self.base_url + route
        return answer(url, self.get(url) if body is None else self.post(url, body))

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """More time for requests whose work has a known size."""
        before, self._allowance = self._allowance, seconds
        try:
            yield
        finally:
            self._allowance = before

    def retrying(self, operation: Callable[[], T]) -> T:
        """`operation` must be safe to repeat."""
        for attempt in range(ATTEMPTS):
            try:
                return operation()
            except Interrupted as interruption:
                fault = interruption
            if attempt + 1 < ATTEMPTS:
                log.logger.warning("warning: vLLM server: %s. Attempt %d of %d follows.", fault, attempt + 2, ATTEMPTS)
                time.sleep(FIRST_PAUSE * 2**attempt)
                self.wait_until_healthy()
        raise ServerError(
            f"The vLLM server at {self.base_url} failed {ATTEMPTS} times in a row. The last time, {fault}. "
            "See its log; if it is only slow, raise `vllm_server_timeout`."
        ) from fault

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                self.ask("/health")
                return
            except Interrupted as fault:
                if time.monotonic() >= deadline:
                    raise ServerError(
                        f"The vLLM server at {self.base_url} has been down for {self.timeout:g} s: {fault}. Start it, "
                        "check `vllm_server_base_url`, or raise `vllm_server_timeout`."
                    ) from fault
            time.sleep(FIRST_PAUSE)

    def _send(self, request: urllib.request.Request) -> Response:
        route, seconds = urllib.parse.urlsplit(request.full_url).path, self.timeout + self._allowance
        try:
            response = _exchange(request, seconds)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            what = f"gave no answer in {seconds:g} s" if isinstance(cause, TimeoutError) else f"failed ({cause})"
            raise Interrupted(f"{route} {what}") from error
        if response.status_code >= 500 or response.status_code in _BUSY:
            raise Interrupted(f"{route} answered {response.status_code} ({response.text[:500]})")
        return response


def answer(url: str, response: Response) -> Any:
    """The JSON of a successful response. Some routes answer in plain text, or not at all."""
    if response.status_code != 200:
        message = f"The vLLM server refused {url} with status {response.status_code}: {response.text[:2000]}"
        raise Refused(message, response.status_code)
    try:
        return response.json()
    except ValueError:
        return response.text


def _exchange(request: urllib.request.Request, seconds: float) -> Response:
    try:
        reply = urllib.request.urlopen(request, timeout=seconds)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Response(reply.status, reply.read().decode(errors="replace"))
