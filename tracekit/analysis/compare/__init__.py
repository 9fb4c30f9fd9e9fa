"""Which of several set-ups is better on one trace."""
