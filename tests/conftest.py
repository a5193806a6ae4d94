"""Settings that make two workers on two cores quick. Most of the time goes to compiling."""

import gc
import os
from pathlib import Path

_CACHE = Path(__file__).parents[1] / ".pytest_cache" / "compiled"

# Workers and the processes that tests start share compiled code, and keep to one thread each.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

gc.set_threshold(100_000)  # Tracing makes many small objects, and each collection walks them all.
