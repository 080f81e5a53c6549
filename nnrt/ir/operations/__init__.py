"""The core operations, by family. Each has one definition: attribute types, shape rule and NumPy evaluation."""
