"""Public pretrained encoders, whose checkpoint a certificate names. They need the extra `pretrained`."""

from nonvacuous.families.provenance import Crop, Preparation, Pretraining
from nonvacuous.pretrained.encoder import Encoder, load

__all__ = ["Crop", "Encoder", "Preparation", "Pretraining", "load"]
