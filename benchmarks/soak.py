"""Checks that a server does not grow: not with idle environments, and not with the work that it has done.

    python -m benchmarks.soak [--backend sqlite] [--environments 10000] [--cycles 3600]

The hour is reckoned at one plan and apply a second, and its 3,600 cycles run back to back, after a warm-up that fills
the bounded caches. With `--cycles 0 --seconds 3600` they run flat out for a real hour. Each cycle is a new manifest on
a new connection. Tasks are counted inside the server, which prints their number on a signal.
"""

import argparse
import re
import signal
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks import graphs
from benchmarks.rig import BACKENDS, Rig
from benchmarks.throughput import applications
from tests.support.programs import until

COUNTING_SERVER = """
import gc, signal, trio
from joomiz.__main__ import main

def tasks(task):
    return 1 + sum(tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)

def tell(*_):
    gc.collect()
    print("tasks:", tasks(trio.lowlevel.current_root_task()), flush=True)

signal.signal(signal.SIGUSR1, tell)
main()
"""
WARM_UP, CLIENTS, PER_APPLICATION = 2000, 8, 10
SETTLE_SECONDS = 12  # Idle threads and connections have gone by then.
SLACK = {"MB": 5, "files": 2, "tasks": 2, "threads": 2}
"""SQLite's two page caches may still be filling, and a duty may be in the middle of a round."""


class Soaked(Rig):
    def spawn(self, command):
        if "serve" in command:
            command = [sys.executable, "-c", COUNTING_SERVER, *command[1:]]
        return super().spawn(command)

    def usage(self):
        time.sleep(SETTLE_SECONDS)
        seen = len(self._task_counts())
        self.servers[0].send_signal(signal.SIGUSR1)
        (tasks,) = until(lambda: self._task_counts()[seen:])
        processes = self.processes()
        return {
            "MB": round(sum(process.memory_info().rss for process in processes) / 1e6, 1),
            "files": sum(process.num_fds() for process in processes),
            "tasks": int(tasks),
            "threads": sum(process.num_threads() for process in processes),
        }

    def _task_counts(self):
        return re.findall(r"tasks: (\d+)", "".join(log.read_text() for log in self.folder.glob("*.log")))


def cycles(rig, ids, total, seconds=0):
    """Runs that many, and goes on until the seconds have passed. Returns how many it ran."""

    def client(id):
        done = 0
        while done < total / len(ids) or time.monotonic() < deadline:
            file = graphs.manifest(id, "flat", 10, uuid.uuid4().int % 10**12, every=True)
            rig.call("POST", "/plan?environment=test", file)
            assert b'"succeeded"' in rig.call("POST", "/apply?environment=test", file).splitlines()[-1]
            done += 1
        return done

    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(len(ids)) as pool:
        return sum(pool.map(client, ids))


def leave_idle(rig, environments):
    """Really deploys to each, so that each has had its actor."""

    def deploy(id):
        names = [f"e{number}" for number in range(PER_APPLICATION)]
        blocks = ", ".join(f"{{name: {name}, managed-resources: [{{id: one, type: data}}]}}" for name in names)
        file = f"{{application: {{id: {id}, name: idle, owner: {{id: bench}}}}, environments: [{blocks}]}}".encode()
        rig.call("POST", "/applications", file)
        for name in names:
            assert b'"succeeded"' in rig.call("POST", f"/deploy?environment={name}", file).splitlines()[-1]

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(deploy, [uuid.uuid4() for _ in range(environments // PER_APPLICATION)]))


def measure(backend, options):
    def row(after):
        rows.append(rig.usage())
        print(f"| {backend} | {after} | {' | '.join(map(str, rows[-1].values()))} |", flush=True)

    rows = []
    with Soaked(backend) as rig:
        ids = applications(rig, CLIENTS)
        row(f"{cycles(rig, ids, WARM_UP):,} cycles of warm-up")
        row(f"{cycles(rig, ids, options.cycles, options.seconds):,} more cycles")
        leave_idle(rig, options.environments)
        row(f"{options.environments:,} environments, deployed and left idle")
    grown = {name for before, after in pairwise(rows) for name in SLACK if after[name] > before[name] + SLACK[name]}
    if grown:
        print(f"{backend} grew in: {', '.join(sorted(grown))}")
    return not grown


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=BACKENDS)
    parser.add_argument("--environments", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=3600)
    parser.add_argument("--seconds", type=float, default=0)
    options = parser.parse_args()
    print("| Database | After | Resident MB | Open files | Tasks | Threads |\n|---|---|--:|--:|--:|--:|")
    sys.exit(not all([measure(backend, options) for backend in ([options.backend] if options.backend else BACKENDS)]))  # noqa: C419
