"""NNAPI's enumerations, operand rules and operation signatures, which validation and lowering share."""
