"""The server's routes."""

import asyncio
import json
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from wcacl_fast.kinds import TaskSpec
from wcacl_fast.workflows.serve.answerer import Answerer, Reply
from wcacl_fast.workflows.serve.batcher import Batcher
from wcacl_fast.workflows.serve.metrics import Metrics
from wcacl_fast.workflows.serve.queries import Limits, Query, parse
from wcacl_fast.workflows.serve.refusals import Refusal, refusal_for

_SECONDS_FOR_A_BODY = 30  # or a client that stalls would keep the server from ever stopping
_BYTES_READ_IN_VAIN = 32 << 20  # many clients see no refusal until they have sent their whole body
_CLIENT_LEFT = 499  # as nginx counts it


def make_app(answerer: Answerer, name: str, limits: Limits) -> Starlette:
    service = _Service(answerer, name, limits)
    return Starlette(
        routes=[
            Route("/predict", service.predict, methods=["POST"]),
            Route("/health", service.health),
            Route("/metrics", service.metrics),
        ]
    )


class _Service:
    def __init__(self, answerer: Answerer, name: str, limits: Limits) -> None:
        self._answerer, self._name, self._limits = answerer, name, limits
        self._batcher, self._metrics = Batcher(self._answer_batch), Metrics()
        self._metrics.queue.set_function(lambda: self._batcher.unanswered)

    async def predict(self, request: Request) -> Response:
        arrived = time.perf_counter()
        try:
            response = await self._response(request)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        except Exception as error:
            response = _refusing(refusal_for(error))
        if response.status_code == HTTPStatus.OK:
            self._metrics.seconds.observe(time.perf_counter() - arrived)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def health(self, _: Request) -> Response:
        tasks = {name: _described(task) for name, task in self._answerer.tasks.items()}
        return _json({"model": self._name, "tasks": tasks, "limits": self._limits._asdict()})

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _response(self, request: Request) -> Response:
        limits, body = self._limits, await _body(request, self._limits.body)
        if self._batcher.unanswered >= limits.queue:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The server is overloaded: {limits.queue:,} requests wait already. Try again later.",
            )
        query = parse(body, self._answerer.tasks, self._answerer.only_task, limits.rows)
        share = max(len(body) / limits.body, len(query.rows) / limits.rows)  # no batch outgrows a request
        reply = await self._batcher.submit(query, share, request.is_disconnected)
        if reply is None:
            raise ClientDisconnect
        if isinstance(reply, Refusal):
            return _refusing(reply)
        for name, cut in zip(query.names, reply.cut, strict=True):
            self._metrics.rows.labels(name).inc(len(reply.answers))
            self._metrics.cut.labels(name).inc(cut)
        return _json({"answers": reply.answers})

    def _answer_batch(self, queries: Sequence[Query]) -> list[Reply | Refusal]:
        self._metrics.batch_rows.observe(sum(len(query.rows) for query in queries))
        return self._answerer(queries)


async def _body(request: Request, most: int) -> bytes:
    parts, size = [], 0
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for part in request.stream():
                if (size := size + len(part)) <= most:
                    parts.append(part)
                elif size > most + _BYTES_READ_IN_VAIN:
                    break
    except TimeoutError:
        message = f"The body did not arrive within {_SECONDS_FOR_A_BODY} seconds. Send it again."
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
    if size > most:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The body is longer than the limit of {most:,} bytes. Send less at once, or raise --max-body.",
        )
    return b"".join(parts)


def _refusing(refusal: Refusal) -> Response:
    return _json({"error": str(refusal)}, refusal.status)


def _described(task: TaskSpec) -> dict[str, Any]:
    columns = ["question", "context"] if task.kind.name == "qa" else list(task.reader.text_columns)
    return {"kind": task.kind.name, "text": columns}


def _json(content: Any, status: int = 200) -> Response:
    """In ASCII, since a row may hold half of a character, which UTF-8 cannot."""
    return Response(json.dumps(content, allow_nan=False), status, media_type="application/json")
