"""`read_table`: files are converted to Arrow once on each node, then memory-mapped."""
