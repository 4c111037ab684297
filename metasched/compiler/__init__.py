"""From a space's decisions to a compiled kernel."""
