"""Measurements of elastic. Not part of the installed package."""
