"""Running on Ray: connecting, placing actors, jobs, metrics and Ray Data.

The two actor classes are in the package `actors`.
"""
