"""minilm-1x128 on two cores, idle and with a busy process on one of them."""

import os
import signal
import subprocess
import sys

import torch
from turns import build, median_seconds, milliseconds, ratio

import tensorglass as tg


def main():
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[:2])
    model, inputs = build("minilm-1x128")
    engine, times = tg.compile(model, inputs), {signal.SIGSTOP: [], signal.SIGCONT: []}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, cores[1:])
            for _ in range(9):
                for order, own in times.items():
                    busy.send_signal(order)
                    own.append(median_seconds(lambda: engine(*inputs), repeat=25))
        finally:
            busy.kill()
    idle, shared = times.values()
    print(f"Idle {milliseconds(idle)}, beside a busy process {milliseconds(shared)}: {ratio(shared, idle):.2f}x")


if __name__ == "__main__":
    with torch.no_grad():
        main()
