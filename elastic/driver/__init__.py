"""What runs in the process that calls `fit()`, whatever the backend. Start with `supervisor`."""
