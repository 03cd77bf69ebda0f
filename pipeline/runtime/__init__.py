"""The store, child processes, resources, the host and its GPUs."""
