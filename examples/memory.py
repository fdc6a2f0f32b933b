"""The peak memory of a run, on Linux, macOS and Windows."""

import sys

import jax


def peak_memory() -> int:
    """Bytes: an accelerator's own figure, or on CPU the peak resident size of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak
