"""The experiments and claims of the two papers, with their config files."""
