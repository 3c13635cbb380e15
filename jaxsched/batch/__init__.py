"""Batch scheduling: the five HCCMS problems, their algorithms and bounds."""
