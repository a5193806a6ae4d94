"""A model, an objective and an engine put together, and run over a table in batches."""

from sm_latent.evaluation.evaluator import Evaluator, Moments
from sm_latent.evaluation.problem import Problem, choose_engine, choose_objective
from sm_latent.evaluation.sampler import Sampler

__all__ = ["Evaluator", "Moments", "Problem", "Sampler", "choose_engine", "choose_objective"]
