"""Did the server keep up, did tracekit keep up, and did the server do the trace's work?"""
