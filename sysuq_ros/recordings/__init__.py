"""Read and write recordings. `reader` opens a path as a `Source`, and `synchronization` makes that a `Recording`."""
