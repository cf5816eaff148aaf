"""What records are expected to hold, and the containers that uneven columns come in."""
