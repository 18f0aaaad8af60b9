"""What a user declares: constraints and models."""
