"""Views as text, CSV and HTML."""
