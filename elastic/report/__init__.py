"""What a run shows: history, events, progress, the HTML report."""
