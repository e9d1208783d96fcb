"""The order of samples, their loading, and table readers."""
