"""What each system runs. Every program takes the folder of a Trial as its one argument."""
