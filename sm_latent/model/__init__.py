"""What every front end produces, and what engines and objectives consume."""

from sm_latent.model.description import Description, Latent, Params
from sm_latent.model.joint import Joint, build_joint
from sm_latent.model.marginal import Marginal
from sm_latent.model.parameters import Space

__all__ = ["Description", "Joint", "Latent", "Marginal", "Params", "Space", "build_joint"]
