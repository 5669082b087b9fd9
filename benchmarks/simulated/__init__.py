"""The planner, compiler and simulator at sizes that need no devices."""
