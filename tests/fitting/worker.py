"""One process of a fit on several devices: `worker.py PORT INDEX FOLDER [STEP AT WHICH TO DIE]`."""

import json
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np

port, index, folder, last = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]
jax.config.update("jax_num_cpu_devices", 3 if port == "0" else 1)
if port != "0":
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, index, coordinator_bind_address=f"127.0.0.1:{port}"
    )

from tests.example_models import fit, linear  # noqa: E402

steps = []


def watch(step, params):
    steps.append(step)
    if last and len(list(folder.glob("*.nc*"))) >= 2 and step >= int(last[0]):
        os._exit(9)
    time.sleep(0.5 * bool(last))


try:
    rows = np.load(folder / "rows.npy", mmap_mode="r")
    result = fit(
        linear, rows, devices=jax.devices(), checkpoint=folder / f"{port != '0'}.nc", callback=watch
    )
    report = {"first": steps[0], **{name: value.tolist() for name, value in result.params.items()}}
except ConnectionError as error:
    report = {"error": str(error)}
print(json.dumps(report), flush=True)
if "error" in report:
    os._exit(1)  # JAX's own shutdown would wait for the lost process.
