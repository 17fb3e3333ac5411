"""What the command line prints, and the demo that tours it."""
