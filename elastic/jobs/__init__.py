"""A run as a Ray job: `plan` decides what to send, `client` sends it and follows it."""
