"""The CPU device. Only `backend` imports the passes and kernel selectors, so loading a cached plan skips them."""
