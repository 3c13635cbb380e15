"""The methods behind the pool. Each maps one instance and a key to a `Solution`."""
