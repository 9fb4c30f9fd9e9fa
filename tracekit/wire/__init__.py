"""What goes over the wire, with no I/O: SSE, each API's requests and replies, and the ways of each server."""
