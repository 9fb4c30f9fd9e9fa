"""The simulated server: a model of an LLM engine behind the five APIs."""
