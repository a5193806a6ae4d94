"""Contrastive divergence (CD-1) with ebmkit's `LatentEBM`, in PyTorch.

Every row keeps a posterior chain, moved by ebmkit's MALA with a step that follows the posterior's
curvature. One block-Gibbs sweep from the data gives the negative sample. Adam's rate decays along a
cosine, and the answer is an average of the path that favours its end. PyTorch has one thread, since
the tensors are small.

Tuning: on data that the benchmark does not use, over rates from 0.003 to 0.03, batches from 500 to
2,000, 1 to 3 MALA moves and 400 to 800 steps. Each problem has the cheapest setting tried whose
final error was near the lowest; cases a, b and c share one.
"""

from typing import NamedTuple

import ebm
import numpy as np
import torch
from torch import Tensor

from . import Params, Record, Task, _coordinates

RECORDS = 40


class Settings(NamedTuple):
    """`moves` is the number of MALA transitions in each update of the latents."""

    steps: int
    rate: float
    batch: int
    moves: int


SETTINGS = {
    **dict.fromkeys("abc", Settings(steps=800, rate=0.015, batch=2000, moves=1)),
    "stiff": Settings(steps=600, rate=0.01, batch=2000, moves=2),
    "20x5": Settings(steps=400, rate=0.01, batch=1000, moves=3),
    "64x32": Settings(steps=400, rate=0.003, batch=1000, moves=3),
}


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    settings = SETTINGS[task.name]
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    start = _coordinates.rectified_start(data, task.latents)
    record(_coordinates.rectified_params(start))
    p = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    average = {name: value.copy() for name, value in start.items()}
    adam = torch.optim.Adam(p.values(), settings.rate, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, settings.steps, settings.rate / 20)

    x = torch.tensor(data, dtype=torch.float32)
    posterior = (x @ torch.linalg.pinv(p["W"].detach()).T).clamp(min=0.01)
    for step in range(settings.steps):
        rows = torch.randperm(len(x))[: settings.batch]
        posterior[rows], loss = _contrast(p, x[rows], posterior[rows], settings.moves)
        adam.zero_grad()
        loss.backward()
        adam.step()
        decay.step()
        for name, value in p.items():
            average[name] += 4 / (step + 4) * (value.detach().numpy() - average[name])
        if (step + 1) % (settings.steps // RECORDS) == 0:
            record(_coordinates.rectified_params(average))
    return _coordinates.rectified_params(average)


def _model(W: Tensor, root: Tensor, sigma: Tensor) -> ebm.LatentEBM:
    """The latent is |u|, so that chains reflect at zero and no Jacobian is needed."""
    return ebm.LatentEBM(
        decoder=lambda x, u: 0.5 * (x - u.abs() @ W.T).square().sum(1) / sigma**2,
        latent_dim=len(root),
        prior=lambda u: 0.5 * (u.abs() @ root).square().sum(1),
    )


def _contrast(p: dict[str, Tensor], x: Tensor, u: Tensor, moves: int) -> tuple[Tensor, Tensor]:
    """The rows' moved latents, and the energy of the data less that of their reconstructions."""
    latents = u.shape[1]
    parts = p["W"], torch.eye(latents) + p["lower"].tril(-1), p["log_sigma"].exp()
    W, root, sigma = (part.detach() for part in parts)
    fixed, model = _model(W, root, sigma), _model(*parts)

    stiffness = torch.linalg.eigvalsh(root @ root.T + W.T @ W / sigma**2)[-1].item()
    mala = ebm.MALA(1.2 / stiffness / latents ** (1 / 3), moves)
    # At this step and noise, one Langevin move is an exact draw of x given the latents.
    exact = ebm.LangevinDynamics(sigma.item() ** 2, steps=1, noise_scale=sigma.item())

    echo, u = fixed.sample_joint(exact, x, z_init=u, steps=1, latent_sampler=mala)
    echo_u = mala.sample(fixed.posterior_energy(echo), u)
    return u, (model.joint_energy(x, u) - model.joint_energy(echo, echo_u)).mean()
