"""nnrt's implementation of LiteRT's interpreter."""

from nnrt.compat import Delegate, Interpreter, InterpreterWithCustomOps, OpResolverType, SignatureRunner, load_delegate
