"""What the commands do. Private."""
