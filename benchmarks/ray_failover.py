"""Two replicas on a local Ray cluster: checks affinity and cancellation, then kills one under load.

unshare -rn sh -c 'ip link set lo up && python -m benchmarks.ray_failover FOLDER'

It needs the `ray` extra, and a network of loopback alone: Ray listens on every interface, and asks the
clouds' metadata addresses where it is even with its usage reporting off.
"""

import asyncio
import os
import socket
import sys
import time
from collections import Counter

import aiohttp

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray
from ray import serve

from benchmarks.servers import metric_in
from tokenmill.ray_serve import Arguments, application

PORT = 8765


async def complete(session, conversation, **body):
    return await session.post(
        "/v1/completions", json={"ignore_eos": True, **body}, headers={"x-session-id": conversation}
    )


async def running(session, conversation):
    async with session.get("/metrics", headers={"x-session-id": conversation}) as response:
        return metric_in(await response.text(), "num_requests_running")


async def stream_for(session, name, seconds, outcomes):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            async with await complete(session, name, prompt=name, max_tokens=24, stream=True) as response:
                whole = (await response.read()).endswith(b"[DONE]\n\n")
                outcomes["answered" if whole else f"status {response.status}, with no [DONE]"] += 1
        except aiohttp.ClientError as error:
            outcomes[f"cut off with {type(error).__name__}"] += 1


def replicas():
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [ray.get_actor(**actor) for actor in actors if "SERVE_REPLICA" in actor["name"]]


async def main():
    async with aiohttp.ClientSession(f"http://127.0.0.1:{PORT}") as session:
        hits = 0
        for turn in range(3):
            for chat in range(8):
                reply = await (
                    await complete(
                        session, f"chat {chat}", prompt=[100 + chat] * (40 + 40 * turn), max_tokens=1
                    )
                ).json()
                hits += turn and reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 40 * turn
        print(f"{hits} of 16 later turns found their whole prefix.")

        streams = [
            await complete(session, "one", prompt="Hi", max_tokens=2000, stream=True) for _ in range(12)
        ]
        print(f"12 open streams run as a batch of {await running(session, 'one'):.0f}.")
        for response in streams:
            response.close()
        await asyncio.sleep(1)
        print(f"A second after they hang up, {await running(session, 'one'):.0f} run.")

        outcomes = Counter()
        load = asyncio.gather(*(stream_for(session, f"client {n}", 30, outcomes) for n in range(12)))
        await asyncio.sleep(6)
        ray.kill(replicas()[0])
        await load
        states = serve.status().applications["default"].deployments["tokenmill"].replica_states
        print(f"With a replica killed under 12 clients: {dict(outcomes)}. Replicas 24 s later: {states}")


if __name__ == "__main__":
    if any(not name.startswith(("lo", "sit", "tunl")) for _, name in socket.if_nameindex()):
        sys.exit(__doc__)
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": PORT})
    serve.run(application(Arguments(model=sys.argv[1], threads=1)))
    asyncio.run(main())
