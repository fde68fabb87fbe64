"""The engine: it takes submissions from any thread, and runs their searches on its own."""
