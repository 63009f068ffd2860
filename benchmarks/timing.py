"""Timing several calls in turns, so that whatever else the machine does hits them all alike."""

import time

SETTLE_SECONDS = 0.01  # for the last contestant's threads to stop spinning


def others_are_idle():
    """Wait until no other thread of this process is using a core. Some pools spin for a tenth of a second."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(SETTLE_SECONDS / 2)
        if time.process_time() - before < SETTLE_SECONDS / 20:
            return


def best_times(calls, rounds=3, seconds=0.04, drop_slow=True, settle=True):
    """The least time of each call. Calls that are out of the running after one round get no more."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        second_best = sorted(best.values())[:2][-1]
        for name, call in calls.items():
            if drop_slow and best[name] > 2 * second_best:
                continue
            if settle:
                others_are_idle()
            deadline, done = time.perf_counter() + seconds, 0
            while done < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                done += 1
                if best[name] > max(seconds, 5 * min(best.values())):
                    break
    return best
