"""Makes specs from the compiles that an application recorded."""
