"""Planning a run as a Ray job. `elastic.ray_backend.job_client` submits and follows it."""
