"""8-bit layers, and putting them into a model."""

from bimetal.nn.linear import Linear
from bimetal.nn.scheme import SCHEMES, Scheme

__all__ = ["SCHEMES", "Linear", "Scheme"]
