"""The public calls, which put the other layers together."""
