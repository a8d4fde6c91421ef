"""8-bit layers, and putting them into a model."""

from bimetal.nn.experts import Experts
from bimetal.nn.linear import Linear
from bimetal.nn.scheme import SCHEMES, Scheme

__all__ = ["SCHEMES", "Experts", "Linear", "Scheme"]
