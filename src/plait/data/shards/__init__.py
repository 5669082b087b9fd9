"""Files whose rows are counted at the start and opened only when their turn comes."""
