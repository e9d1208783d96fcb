"""Ready Tasks, built on the public interface alone."""
