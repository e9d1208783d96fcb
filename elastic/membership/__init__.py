"""Who trains: pure decisions, with no Ray, torch or clock inside."""
