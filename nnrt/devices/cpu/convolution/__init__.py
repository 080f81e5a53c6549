"""float32 convolution, pooling and resampling."""
