"""Shares out the time that requests lost among its causes.

`timeline` and `pauses` say what each replica did with its time, `waits` and `losses` what that cost each request, and
`causes` what it cost the slowest. `words`, `remedies`, `view` and `perfetto` are for people.
"""
