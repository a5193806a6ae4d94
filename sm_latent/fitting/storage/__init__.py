"""Fits and checkpoints on disk. `docs/storage.md` describes the format."""

from sm_latent.fitting.storage.checkpoint import Checkpoint
from sm_latent.fitting.storage.fits import Saved, read_fit, write_fit

__all__ = ["Checkpoint", "Saved", "read_fit", "write_fit"]
