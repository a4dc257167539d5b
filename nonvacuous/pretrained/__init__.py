"""Public pretrained models, whose checkpoint a certificate names. They need the extra `pretrained`."""

from nonvacuous.inputs.pretraining import Crop, Preparation, Pretraining
from nonvacuous.pretrained.encoder import Encoder
from nonvacuous.pretrained.language_model import LanguageModel
from nonvacuous.pretrained.loading import load
from nonvacuous.pretrained.tuned import TunedModel

__all__ = ["Crop", "Encoder", "LanguageModel", "Preparation", "Pretraining", "TunedModel", "load"]
