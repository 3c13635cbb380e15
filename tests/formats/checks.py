def jobs(trace):
    """The arrivals, the lengths and the number of skipped rows."""
    return trace.arrival.round(6).tolist(), trace.length.tolist(), trace.skipped
