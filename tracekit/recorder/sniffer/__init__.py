"""Reads LLM calls from captured packets: pcap, then link layers and IP, TCP streams, HTTP, and captures."""
