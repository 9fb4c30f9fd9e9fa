"""The highest load that a server bears."""
