"""Time and memory of one action."""

import threading
import timeit

import psutil


def with_peak_memory(action):
    """The seconds that it takes, and the most GB that it adds."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    done = threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds = timeit.timeit(action, number=1)
    done.set()
    return seconds, (max(sizes) - sizes[0]) / 1e9
