"""The routes, on Starlette, and the thread in which Uvicorn serves them."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mindllm.errors import UserError
from mindllm.inference.generation import TokenEvent
from mindllm.serving.completions import ChatCompletion, Completion, Json, ServedModel, TextCompletion
from mindllm.serving.protocol import ApiError, ChatRequest, CompletionRequest
from mindllm.serving.scheduler import Scheduler, Submission

MAX_BODY_BYTES = 4 << 20
_CLOSING_SECONDS = 2


def build_app(model: ServedModel, scheduler: Scheduler, api_key: str | None) -> Starlette:
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "mindllm"}
    encoder = ThreadPoolExecutor(1)  # A long prompt must not hold up the others' streams.

    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2]
        if api_key and not secrets.compare_digest(given.encode(), api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def models(request: Request) -> Response:
        authorize(request)
        if request.path_params.get("name", model.name) != model.name:
            raise ApiError(404, f"The one model here is {model.name}.", param="model", code="model_not_found")
        return _json(card if request.path_params else {"object": "list", "data": [card]})

    async def complete(parse: Callable[[bytes], Completion], request: Request) -> Response:
        authorize(request)
        body = await _body(request)
        try:
            completion = await asyncio.get_running_loop().run_in_executor(encoder, parse, body)
        except ValidationError as error:
            raise ApiError.of(error) from None
        except UserError as error:
            raise ApiError(400, str(error)) from None
        return _Generating(completion, scheduler)

    text = partial(complete, lambda body: TextCompletion(CompletionRequest.model_validate_json(body), model))
    chat = partial(complete, lambda body: ChatCompletion(ChatRequest.model_validate_json(body), model))
    routes = [Route("/v1/models", models), Route("/v1/models/{name:path}", models)]
    routes += [Route("/v1/completions", text, methods=["POST"]), Route("/v1/chat/completions", chat, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException), _refusal))


@contextmanager
def serving(app: Starlette, listener: socket.socket) -> Iterator[None]:
    """The calling thread stays free for the model, whose card was set up there."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=_CLOSING_SECONDS))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _Generating(Response):
    """It holds its places in the queue for as long as it is being sent, and the client is there."""

    def __init__(self, completion: Completion, scheduler: Scheduler) -> None:
        self._completion, self._scheduler = completion, scheduler
        self._events: asyncio.Queue[tuple[int, TokenEvent | ApiError]] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        choices = enumerate(completion.choices)
        self._submissions = [Submission(it.prompt, it.params, partial(self._put, index)) for index, it in choices]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scheduler.admit(self._submissions)
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, nothing else can be received.
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            for submission in self._submissions:
                self._scheduler.withdraw(submission)
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._completion.request.stream:
            stream = StreamingResponse(self._as_events(), media_type="text/event-stream")
            return await stream.stream_response(send)
        async for _ in self._chunks():
            pass
        await _json(self._completion.whole())(scope, receive, send)

    def _put(self, index: int, event: TokenEvent | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _chunks(self) -> AsyncIterator[Json]:
        while not self._completion.is_finished:
            index, event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            chunk = self._completion.add(index, event)
            if self._completion.choices[index].finish_reason:  # The model knows nothing of stop strings.
                self._scheduler.withdraw(self._submissions[index])
            if chunk:
                yield chunk

    async def _as_events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
            if self._completion.request.stream_options.include_usage:
                yield f"data: {json.dumps(self._completion.usage_chunk())}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for block in request.stream():
            if len(body := body + block) > MAX_BODY_BYTES:
                raise ApiError(400, f"The request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The request ended before its body did.") from None
    return bytes(body)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # in ASCII, as any text can be


def _refusal(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}.")
    return _json(error.body, error.status)
