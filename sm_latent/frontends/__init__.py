"""The ways to write a model, and the step that binds one to a table."""

from sm_latent.frontends.binding import BoundModel, bind
from sm_latent.frontends.functions import describe_log_joint
from sm_latent.frontends.model import Model, ModelLike, as_model

__all__ = ["BoundModel", "Model", "ModelLike", "as_model", "bind", "describe_log_joint"]
