"""A `transformers` pipeline behind the libraries of `wcacl serve`, for `bench.server` to start."""

import argparse
import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import transformers
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from wcacl_fast import process
from wcacl_fast.workflows.serve import listening, url_of
from wcacl_fast.workflows.serve.batcher import Batcher

_BATCH = 8  # of texts that are sorted by length, so that little is padding


def make_app(classify: transformers.Pipeline, batched: bool) -> Starlette:
    """It answers with the likeliest class alone, and takes one row a request."""

    def in_batches(texts: list[str]) -> list[dict]:
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))
        answers = classify([texts[place] for place in order], batch_size=_BATCH)
        return [answer for _, answer in sorted(zip(order, answers, strict=True))]

    thread, batcher = ThreadPoolExecutor(1), Batcher(in_batches)

    async def predict(request: Request) -> JSONResponse:
        [text] = (await request.json())["rows"]
        if batched:
            answers = [await batcher.submit(text, 0, request.is_disconnected)]
        else:
            answers = await asyncio.wrap_future(thread.submit(classify, text))
        return JSONResponse({"answers": answers})

    return Starlette(routes=[Route("/predict", predict, methods=["POST"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder")
    parser.add_argument("classes", type=int, help="of a head with random weights")
    parser.add_argument("--batched", action="store_true", help="through the queue of `wcacl serve`")
    arguments = parser.parse_args()
    process.own_the_process()  # our settings of malloc and the garbage collector
    process.keep_freed_memory()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    head = {"num_labels": arguments.classes}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.encoder, **head)
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=arguments.encoder, device="cpu", truncation=True
    )
    with listening("127.0.0.1", 0) as listener:
        print(json.dumps({"url": url_of(listener)}), flush=True)
        config = uvicorn.Config(make_app(classify, arguments.batched), access_log=False, log_config=None)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
