"""Which rows make up each step, as a function of the seed and the step."""
