"""Thin Ray shells around `elastic`: the worker, the coordinator, the pool, the cluster."""
