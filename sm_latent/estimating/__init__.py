"""A model, an objective and an engine put together, and run over a table in batches."""

from sm_latent.estimating.evaluator import Evaluator, Moments
from sm_latent.estimating.problem import Problem, choose_engine, choose_objective
from sm_latent.estimating.sampler import Sampler

__all__ = ["Evaluator", "Moments", "Problem", "Sampler", "choose_engine", "choose_objective"]
