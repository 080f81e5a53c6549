"""The front end for models made by `nnrt.nnapi.ModelBuilder`, which has already validated them."""

from nnrt.frontends.nnapi import arithmetic, detection, images, movement, recurrent
from nnrt.frontends.nnapi.graphs import list_unsupported_operators, lower_model

# Importing each module registers its lowerings in LOWERINGS.
__all__ = ["arithmetic", "detection", "images", "list_unsupported_operators", "lower_model", "movement", "recurrent"]
