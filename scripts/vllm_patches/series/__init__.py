"""A release: its pin, its patches, and what they make of upstream's source."""
