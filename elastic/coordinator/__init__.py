"""What the coordinator's actor holds: the supervisor and its jobs. None of it imports torch."""
