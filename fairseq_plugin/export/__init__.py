"""The ensemble step as a module, and its export."""
