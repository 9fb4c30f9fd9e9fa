"""The timed process. Nothing here may block, touch the disk, or import polars."""
