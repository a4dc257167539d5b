"""Public pretrained encoders, whose checkpoint a certificate names. They need the extra `pretrained`."""

from nonvacuous.inputs.pretraining import Crop, Preparation, Pretraining
from nonvacuous.pretrained.encoder import Encoder, load

__all__ = ["Crop", "Encoder", "Preparation", "Pretraining", "load"]
