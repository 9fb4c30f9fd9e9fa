"""The timed process's HTTP client: non-blocking sockets, read with the kernel's timestamps."""
