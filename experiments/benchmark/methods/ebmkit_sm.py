"""ebmkit's exact score matching on the RBM's free energy, with its `Trainer`.

The data are standardised, the hidden units are centred, and Adam's rate decays to zero along a
cosine. PyTorch has one thread, since the tensors are small. Nothing is compiled, so a warm fit
would save only the imports, and none is run.

Tuning: on data that the benchmark does not use, over rates from 0.03 to 0.1, batches of 500 and
1,000, 800 to 2,000 steps and two widths of the start. This is the cheapest setting tried at which
every seed reached the best likelihood seen.
"""

from typing import NamedTuple

import ebm
import numpy as np
import torch
from torch import Tensor, nn

from . import Params, Record, Task, _coordinates

RECORDS = 40


class Settings(NamedTuple):
    """`spread` is the standard deviation of the starting weights, and `sigma` the starting σ."""

    steps: int
    rate: float
    batch: int
    spread: float
    sigma: float


SETTINGS = Settings(steps=1000, rate=0.05, batch=1000, spread=0.5, sigma=0.5)


class FreeEnergy(nn.Module):
    """Minus the RBM's unnormalised log-density, with the hidden units summed out."""

    def __init__(self, start: Params) -> None:
        super().__init__()
        self.free = nn.ParameterDict({name: torch.tensor(value) for name, value in start.items()})

    def forward(self, x: Tensor) -> Tensor:
        p = self.free
        precision = torch.exp(-2 * p["log_sigma"])
        logits = p["c"] + (x * precision) @ p["W"]
        hidden = nn.functional.softplus(logits) - logits / 2
        return 0.5 * (x - p["b"]).square() @ precision - hidden.sum(1)


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    steps, rate, batch, spread, sigma = SETTINGS
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    mean, sd = data.mean(axis=0), data.std(axis=0)
    x = torch.tensor((data - mean) / sd, dtype=torch.float32)
    energy = FreeEnergy(_coordinates.rbm_start(len(mean), task.latents, seed, spread, sigma))
    adam = torch.optim.Adam(energy.parameters(), rate, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    trainer = ebm.Trainer(
        energy, ebm.ExactScoreMatching(), adam, device="cpu", callback=lambda *_: decay.step()
    )
    for _ in range(RECORDS):
        trainer.fit(x, steps // RECORDS, batch, verbose=False)
        free = {name: value.detach().numpy() for name, value in energy.free.items()}
        params = _coordinates.rbm_params(free, mean, sd)
        record(params)
    return params
