"""Speed, memory and accuracy. docs/results.md has the commands and the current figures."""
