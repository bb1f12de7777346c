"""One command an experiment, and what they share: protocols, prompt sets, statistics and run folders."""
