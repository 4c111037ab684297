"""Products of matrices, with their epilogues."""
