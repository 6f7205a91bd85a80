"""What a round trip to another process's device costs, with two CPU processes on 127.0.0.1."""

import functools
import pathlib
import statistics
import sys

import common
import jax
import numpy as np

import devplace
from devplace._format.words import short_bytes
from devplace._report.stopwatch import seconds, short_time


def measure():
    home, other = (jax.local_devices(process_index=rank)[0] for rank in range(2))
    ours = devplace.jit(lambda x: devplace.on(other)(lambda y: 2 * y)(x + 1) - 1, device=home)
    first, second, third = map(jax.jit, (lambda x: x + 1, lambda y: 2 * y, lambda y: y - 1))

    def by_hand(x):
        return third(jax.device_put(second(jax.device_put(first(x), other)), home))

    rows = []
    for size in (4_000, 1_000_000, 32_000_000):
        x = jax.device_put(np.ones(size // 4, np.float32), home)
        calls = [functools.partial(f, x) for f in (ours, by_hand)]
        results = jax.block_until_ready([call() for call in calls])
        if jax.process_index() == 0:
            common.assert_close(*results, 0)
        # Both processes must make the same number of calls, so the count is fixed.
        rounds = [[seconds(call) for call in calls] for _ in range(31)]
        times = [short_time(statistics.median(column)) for column in zip(*rounds, strict=True)]
        ratio = statistics.median(a / b for a, b in rounds)
        rows.append([short_bytes(size), *times, f"{ratio:.2f}"])
    print(common.display.table(["each way", "devplace", "by hand", "ratio"], rows, range(4)))


if __name__ == "__main__":
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
    import cluster

    (code, log), _ = cluster.launch(measure)
    print(f"{common.machine.cpu_name()}; JAX {jax.__version__}\n\n{log}")
    sys.exit(code != 0)
