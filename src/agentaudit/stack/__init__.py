"""Running the whole product on one machine: what `up` and `demo` start."""
