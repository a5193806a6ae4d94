"""What a support means. To add one, subclass `Geometry` and list it in `support.KINDS`."""

from sm_latent.geometry.base import softplus
from sm_latent.geometry.circle import wrap
from sm_latent.geometry.columns import Columns
from sm_latent.geometry.support import Support

__all__ = ["Columns", "Support", "softplus", "wrap"]
