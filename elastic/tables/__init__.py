"""Table files, converted once on each node and then memory-mapped."""
