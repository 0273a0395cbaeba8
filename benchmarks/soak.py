"""Run many trials under random faults and random kills, and check that nothing is lost or leaked.

Exits with 1 if a trial is lost, repeated, wrong or hung, or if the caller's memory, descriptors,
threads or processes grow. A peer would not finish, so the time is compared with a run without faults.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import queue
import random
import resource
import signal
import statistics
import sys
import threading
import time
import warnings
from collections import Counter

import psutil

import isolate

FAULTS = ("raise", "sys.exit", "os._exit", "segfault", "SIGKILL", "SIGSTOP", "hang")
OUTSIDE = "died of SIGKILL"
EXPECTED = {
    "raise": "raised ValueError",
    "sys.exit": "raised SystemExit",
    "os._exit": "exited with code 0",
    "segfault": "died of SIGSEGV",
    "SIGKILL": "died of SIGKILL",
    "SIGSTOP": "ran past trial_timeout",
    "hang": "ran past trial_timeout",
}
MEMORY_SLACK = 5 << 20


def trial(number, fault):
    print("trial", number)
    time.sleep(0.01)  # a window for the kills
    if fault == "raise":
        raise ValueError(number)
    if fault == "sys.exit":
        sys.exit(1)
    if fault == "os._exit":
        os._exit(0)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "hang":  # with the GIL held
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)
    return number * number


def kill_at_random(rng, orders, kills):
    """Kill this process's own descendants: workers, templates and keepers alike."""
    while orders.get():
        time.sleep(rng.random() / 20)
        with contextlib.suppress(psutil.Error, IndexError, ValueError):
            victim = rng.choice(psutil.Process().children(recursive=True))
            depth = [parent.pid for parent in victim.parents()].index(os.getpid())
            victim.kill()
            kills[("keeper", "template", "worker")[min(depth, 2)]] += 1


def holdings():
    gc.collect()
    me = psutil.Process()
    return me.memory_info().rss, me.num_fds(), threading.active_count(), len(me.children(recursive=True))


def is_right(ended):
    number, fault = ended.params["number"], ended.params["fault"]
    if ended.ok:
        return fault is None and ended.value == number * number
    return ended.error.summary.startswith((OUTSIDE, EXPECTED.get(fault, OUTSIDE)))


def soak(args, reuse):
    """Print what happened, and return the problems."""
    rng, kills, orders = random.Random(args.seed), Counter(), queue.SimpleQueue()
    options = {"n_jobs": args.slots, "reuse": reuse, "trial_timeout": args.timeout, "exit_timeout": 5}
    options |= {"devices": "cpu", "output": "quiet", "progress": False}
    faults = [rng.choice(FAULTS) if rng.random() < args.faults else None for _ in range(args.trials)]

    calm = max(1, args.trials // 10)
    began = time.monotonic()
    isolate.map(trial, {"number": range(calm), "fault": None}, **options)
    calm_pace = (time.monotonic() - began) / calm
    before = holdings()

    killer = threading.Thread(target=kill_at_random, args=(rng, orders, kills), daemon=True)
    seen, outcomes, problems, samples = bytearray(args.trials), Counter(), [], []
    points = ({"number": number, "fault": fault} for number, fault in enumerate(faults))
    began = time.monotonic()
    killer.start()
    for position, ended in enumerate(isolate.imap(trial, points, **options)):
        signal.alarm(120)  # ends this process if the sweep hangs
        if rng.random() < args.kills:  # by trials, not by time, so that a slow machine gets the same test
            orders.put(True)
        seen[ended.index] += 1
        outcomes[type(ended.error).__name__ if ended.error else "ok"] += 1
        if not is_right(ended):
            problems.append(f"unexpected outcome: {ended.error or ended}")
        if position % max(1, args.trials // 40) == 0:
            samples.append(holdings())
    signal.alarm(0)
    orders.put(False)
    killer.join()
    seconds = time.monotonic() - began
    isolate.map(trial, {"number": [0], "fault": None}, **options)  # a warm template again, as before
    after = holdings()

    quarter = max(1, len(samples) // 4)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"reuse={reuse}: {args.trials} trials in {seconds:.1f} s", end=", ")
    print(f"{seconds / args.trials / calm_pace:.1f} times the time per trial without faults")
    print(f"  outcomes: {dict(outcomes)}; kills from outside: {dict(kills)}")
    print(f"  lost: {seen.count(0)}; repeated: {sum(times > 1 for times in seen)}")
    print(f"  median memory, second and last quarter: {early[0] / 2**20:.1f}, {late[0] / 2**20:.1f} MiB")
    print(f"  descriptors, threads and processes, before and after: {before[1:]}, {after[1:]}")
    if seen.count(1) != args.trials:
        problems.append("some trials did not end exactly once")
    if late[0] - early[0] > MEMORY_SLACK:
        problems.append("the caller's memory grew")
    if late[1] - early[1] > 4 * args.slots or any(a > b for a, b in zip(after[1:], before[1:], strict=True)):
        problems.append("descriptors, threads or processes were left")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--faults", type=float, default=0.1, help="share of trials that fail by themselves")
    parser.add_argument("--kills", type=float, default=0.03, help="kills from outside, per trial")
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--timeout", type=float, default=2.0, help="trial_timeout, which ends the hangs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore", isolate.IsolateWarning)
    problems = [problem for reuse in (False, True) for problem in soak(args, reuse)]
    print("\n".join(problems) or "No problems.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
