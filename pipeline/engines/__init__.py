"""vLLM as a process: finding or installing it, launching it, and reading what it says."""
