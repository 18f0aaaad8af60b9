"""The likelihood that is left when latent values are integrated out."""
