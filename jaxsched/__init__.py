"""A JAX simulator and learners for cloud scheduling."""
