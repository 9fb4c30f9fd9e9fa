"""The engine's steps, seen from outside.

An engine gives one token to each running request in a step, so chunks arrive in bunches, and the bunches are the steps.
`ticks` reads the chunks, and `links` and `replicas` find the streams that tick together. `bunches` cuts one replica's
ticks into steps, `pace` learns how long a step takes, `prefills` places the prompts, and `find` puts these together.
"""
