"""`make gpu`: the tests and benchmarks that need a GPU."""
