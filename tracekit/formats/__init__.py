"""Other tools' traces and logs, in and out. One file per format."""
