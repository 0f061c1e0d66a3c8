"""Writers for other runtimes, and what they share. Each writer needs its own extra."""
