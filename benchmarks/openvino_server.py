"""The thinnest streaming /v1/completions over OpenVINO GenAI's continuous batching. Runs in its own venv."""

import argparse
import asyncio
import json
import threading
from itertools import count
from queue import SimpleQueue

import numpy as np
import openvino as ov
import openvino_genai as genai
from aiohttp import web
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--port", type=int)
arguments = parser.parse_args()

scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching, scheduling.cache_size = True, 2
pipeline = genai.ContinuousBatchingPipeline(arguments.model, scheduling, "CPU")
tokenizer = Tokenizer.from_file(f"{arguments.model}/tokenizer.json")
inbox, ids = SimpleQueue(), count()


def step_for_ever():
    running = []
    while True:
        while not running or not inbox.empty():
            prompt, config, deliver = inbox.get()
            running.append((pipeline.add_request(next(ids), ov.Tensor(np.array([prompt])), config), deliver))
        pipeline.step()
        for handle, deliver in list(running):
            while handle.can_read():
                for output in handle.read().values():
                    deliver(output.generated_ids)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                deliver(None)
                running.remove((handle, deliver))


async def complete(request):
    body, config = await request.json(), pipeline.get_config()
    config.max_new_tokens, config.ignore_eos = body["max_tokens"], body.get("ignore_eos", False)
    config.do_sample = body["temperature"] > 0
    if config.do_sample:
        config.temperature, config.top_k, config.top_p = body["temperature"], body["top_k"], body["top_p"]
    loop, outputs = asyncio.get_running_loop(), asyncio.Queue()
    prompt = tokenizer.encode(body["prompt"]).ids
    inbox.put((prompt, config, lambda tokens: loop.call_soon_threadsafe(outputs.put_nowait, tokens)))

    response, decoder, total = web.StreamResponse(), DecodeStream(skip_special_tokens=True), 0
    await response.prepare(request)
    while (tokens := await outputs.get()) is not None:
        total += len(tokens)
        if tokens:
            text = "".join(decoder.step(tokenizer, token) or "" for token in tokens)
            await response.write(f"data: {json.dumps({'choices': [{'text': text}]})}\n\n".encode())
    await response.write(
        f"data: {json.dumps({'choices': [], 'usage': {'completion_tokens': total}})}\n\n".encode()
    )
    return response


async def health(_):
    return web.Response()


threading.Thread(target=step_for_ever, daemon=True).start()
app = web.Application()
app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
web.run_app(app, host="127.0.0.1", port=arguments.port)
