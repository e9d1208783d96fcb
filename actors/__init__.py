"""The two Ray actor classes of elastic-trainer. This package is private: do not import it.

Each is a thin shell around code in `elastic`, and `elastic.trainer` is the only importer.
"""
