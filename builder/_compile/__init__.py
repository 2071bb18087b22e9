"""What runs inside a worker process. Only this package imports the DSL."""
