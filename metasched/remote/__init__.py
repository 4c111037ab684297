"""What every client of `metasched serve` needs, with the standard library alone."""
