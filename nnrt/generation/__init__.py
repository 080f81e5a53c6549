"""Token generation with exported language and speech models.

`directory`, `options` and `decoder_interface` read a model's files. `tracing/` builds the loop around its decoder,
`programs` plans that loop, and `engine` runs requests on it for `generator`, the public interface.
"""

from nnrt.generation.generator import GenerationSession, Generator

__all__ = ["GenerationSession", "Generator"]
