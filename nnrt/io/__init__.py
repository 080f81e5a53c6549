"""Reading model files and writing files safely. It does not parse models."""
