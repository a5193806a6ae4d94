"""The one operation between processes: each hands its arrays to all the others."""

import io

import jax
import numpy as np

from sm_latent._jax import process_allgather


def exchange(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Each process's arrays. They travel as bytes, which keeps their precision and their shapes."""
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array, allow_pickle=False)
    message = np.frombuffer(buffer.getvalue(), np.uint8)
    try:
        longest = int(process_allgather(np.int32(len(message))).max())
        # Few distinct lengths make for few compilations.
        received = process_allgather(np.resize(message, 1 << max(longest.bit_length(), 12)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(
            "Another process of this fit was lost. Start them all again: with `checkpoint=`, the "
            "fit goes on from its last saved step."
        ) from error
    streams = [io.BytesIO(row.tobytes()) for row in received]
    return [[np.load(stream) for _ in arrays] for stream in streams]
