"""How much gets done in a second: whole cycles over many environments, and refusals at a locked one.

python -m benchmarks.throughput [--backend sqlite] [--seconds 10]
"""

import argparse
import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchmarks import graphs
from benchmarks.load import hammer, summary
from benchmarks.rig import BACKENDS, NULL_PROVISIONER, Rig
from benchmarks.tools import FIRST, Tofu

SIZE = 10
TURNS = 5


def applications(rig, count):
    ids = [uuid.uuid4() for _ in range(count)]
    for id in ids:
        rig.call("POST", "/applications", graphs.manifest(id, "flat", 0))
    return ids


def joomiz_cycles(backend, seconds, clients=32):
    """Each cycle plans and applies, over HTTP, a new file that changes all ten resources of the client's own."""

    async def cycle(connection, client, round):
        file = graphs.manifest(ids[client], "flat", SIZE, round, every=True)
        await connection.post("/plan?environment=test", file)
        _, lines = await connection.post("/apply?environment=test", file)
        group, last = map(json.loads, lines.splitlines())
        assert last["status"] == "succeeded" and "unchanged" not in {result["action"] for result in group["results"]}

    with Rig(backend, workers=2 if backend == "postgres" else 1) as rig:
        ids = applications(rig, clients)
        return hammer(rig.ports, rig.token, clients, seconds, cycle)


def tofu_cycles(backend, seconds, clients=4):
    def cycles(project):
        latencies = []
        while time.perf_counter() < start + seconds:
            project.write(len(latencies) + 1, every=True)
            latencies.append(project.change(created=0, updated=SIZE))
        return latencies

    with Rig(backend) as rig, ThreadPoolExecutor(clients) as pool:
        projects = [Tofu(rig, "flat", SIZE) for _ in range(clients)]
        for project in projects:
            project.do(FIRST)
        start = time.perf_counter()
        return summary(list(pool.map(cycles, projects)), time.perf_counter() - start)


def refusals(backend, seconds, clients=200):
    """Recorded 409s while one slow apply holds the lock, and the same load on a route that does nothing.

    The two take turns, and each is given by its median turn.
    """

    async def refused(connection, client, round):
        status, _ = await connection.post("/apply?environment=test", file)
        assert status == 409

    with Rig(backend, provisioner=[*NULL_PROVISIONER, "--delay", "3600"]) as rig:
        file = graphs.manifest(*applications(rig, 1), "flat", SIZE)
        rig.call("POST", "/plan?environment=test", file)
        rig.call("POST", "/apply?environment=test", file)
        _, port = rig.spawn([sys.executable, "-m", "benchmarks.bare_route"])
        ours, bare = [], []
        for _ in range(TURNS):
            ours.append(hammer(rig.ports, rig.token, clients, seconds / TURNS, refused))
            bare.append(hammer([port], rig.token, clients, seconds / TURNS, refused))
        done = sum(turn["done"] for turn in ours)
        assert _count(rig, "/runs?status=refused") == _count(rig, "/audit-events?outcome=refused") == done
        return [sorted(turns, key=lambda turn: turn["per_second"])[TURNS // 2] for turns in (ours, bare)]


def _count(rig, path):
    count, cursor = 0, ""
    while cursor is not None:
        page = json.loads(rig.call("GET", f"{path}&page_size=100{cursor and f'&cursor={cursor}'}"))
        count, cursor = count + len(page["items"]), page["nextCursor"]
    return count


def measure(backend, seconds):
    ours, bare = refusals(backend, seconds)
    cycles = {"joomiz": joomiz_cycles(backend, seconds), "tofu": tofu_cycles(backend, seconds)}
    return {"cycles": cycles, "refusals": {"joomiz": ours, "bare": bare}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=BACKENDS, default="sqlite")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    print(json.dumps(measure(options.backend, options.seconds), indent=2))
