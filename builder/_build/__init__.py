"""A build from end to end, its cache and its report. It never imports the DSL."""
