"""The parts of the event engine for jobs that have tasks: their dependencies, and a central queue."""
