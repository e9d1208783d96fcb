"""elastic and its peers on the same work, side by side. README.md gives the method."""
