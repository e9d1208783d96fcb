"""Summing gradients along one fixed tree, within a worker and across the replicas."""
